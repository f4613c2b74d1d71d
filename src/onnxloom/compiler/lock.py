"""One thread compiles at a time."""

import os
import threading

# Held for all compilation, and across fork, so that no child inherits half-made state or a lock with no owner.
compiler_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=compiler_lock.acquire, after_in_parent=compiler_lock.release, after_in_child=compiler_lock.release
    )
