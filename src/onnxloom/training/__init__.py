"""Fine-tuning: graph + loss -> gradient graph -> one step graph, run in a loop. `tuner.Tuner` is the way in."""
