"""The flags by which `sample` and `export` read a base model otherwise than the run did."""

from dataclasses import dataclass
from typing import Any

from steadytrain.core.options.fields import option, option_types
from steadytrain.diffusion.options import BaseModelOptions


@dataclass(kw_only=True)
class RecordedModelOptions(BaseModelOptions):
    """The base model, by default as the run has recorded it."""

    pretrained_model_name_or_path: str | None = option(  # type: ignore[assignment]
        None, "A Hub name, a pipeline folder or one file. Else the run's.", aliases=("base_model",)
    )
    pretrained_vae_model_name_or_path: str | None = option(None, "A VAE to use instead of SDXL's own.")
    prediction_type: str | None = option(None, "What SD or SDXL outputs.", choices=("epsilon", "v_prediction"))

    def model_options(self) -> dict[str, Any]:
        """Return what the user has said of the base model."""
        return {name: getattr(self, name) for name in option_types(RecordedModelOptions) if self.changed(name)}
