"""Six GRPO papers on one training core. Importing this package does not import torch."""

from . import compat

compat.install()
