"""Models: frozen dataclasses with `init` and `apply` that are their own configuration."""

from nnjax.models._config import from_config, to_config
from nnjax.models._decoder import Decoder
from nnjax.models._encoder import Encoder
from nnjax.models._mlp import MLP

__all__ = ["MLP", "Decoder", "Encoder", "from_config", "to_config"]
