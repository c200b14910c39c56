"""Each paper on a pretrained model and public data, beside its baselines."""
