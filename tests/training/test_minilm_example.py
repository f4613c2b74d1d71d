import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune_minilm.py"


@pytest.mark.download
def test_the_last_layer_of_minilm_is_tuned_and_the_loss_falls():
    hub = pytest.importorskip("huggingface_hub")
    example = runpy.run_path(str(EXAMPLE))
    try:
        for name in ("onnx/model.onnx", "tokenizer.json"):
            hub.hf_hub_download(example["REPOSITORY"], name)
    except OSError as error:
        pytest.skip(f"MiniLM cannot be downloaded: {type(error).__name__}")
    fitted = example["main"](epochs=5)
    assert len(fitted.trained_coef_) == 18  # Six dense layers, two norms and the head, each with a bias.
    assert fitted.loss_curve_[-1] < fitted.loss_curve_[0]
    assert fitted.predict(example["tokenize"](["a refund of the fee", "the parcel is late"])).tolist() == [
        "billing",
        "delivery",
    ]
