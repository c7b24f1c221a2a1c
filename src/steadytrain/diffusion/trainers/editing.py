"""Editing adapters learn from a source image, an instruction and a target."""

from dataclasses import dataclass

from PIL import Image

from steadytrain.core.console import say
from steadytrain.core.errors import InputError
from steadytrain.core.files import existing_folder, real_path
from steadytrain.core.loop.run import Run
from steadytrain.core.options.fields import option
from steadytrain.diffusion.card import EDITING_TAG, CardText, adapter_loading
from steadytrain.diffusion.data.columns import EditSources, ExtraColumns
from steadytrain.diffusion.data.decode import read_given_image
from steadytrain.diffusion.data.splits import ImageData
from steadytrain.diffusion.families.flow import PATCH_SIDE, FlowFamily
from steadytrain.diffusion.trainers.dreambooth import open_dreambooth_data
from steadytrain.diffusion.trainers.flow_dreambooth import FlowDreamBoothOptions
from steadytrain.diffusion.trainers.paired import require_matching_counts

SOURCE_FOLDERS = {"instance_data_dir": "cond_data_dir", "eval_data_dir": "eval_cond_data_dir"}  # by their targets'


@dataclass(kw_only=True)
class EditingOptions(FlowDreamBoothOptions):
    """The sources of the edits."""

    cond_image_column: str | None = option(
        None, "The column with the image that is to become --image_column's.", replaces=("cond_data_dir",)
    )
    cond_data_dir: str | None = option(
        None, "A folder of such images, with the names of --instance_data_dir's.", replaces=("cond_image_column",)
    )
    eval_cond_data_dir: str | None = option(None, "The same for --eval_data_dir.")
    validation_image: list[str] | None = option(
        None, "Images for the samples to edit: one, or one a prompt.", per_launch=True
    )
    instance_prompt: str | None = option(None, "The instruction for pairs without a caption.")  # type: ignore[assignment]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_sources()
        if self.instance_prompt is None and not (self.caption_column or self.caption_files):
            raise InputError("There is no instruction to train on. Give --instance_prompt or --caption_column.")
        for prompts in filter(None, (self.sample_prompts, self.final_prompts)):
            if self.has_sources and not self.validation_image:
                raise InputError("The samples need an image to edit. Give --validation_image, or no prompt for them.")
            require_matching_counts(len(self.validation_image or ()), len(prompts))
        if not (self.sample_prompts or self.final_prompts):
            self.note_unused("without --validation_prompt", "validation_image")

    def _check_sources(self) -> None:
        if self.cond_image_column and self.cond_data_dir:
            raise InputError("Give --cond_image_column or --cond_data_dir, not both.")
        if self.cond_image_column and self.cond_image_column in (self.image_column, self.caption_column):
            raise InputError("--cond_image_column names the column of the targets or of the captions.")
        if self.cond_data_dir and not self.instance_data_dir:
            raise InputError("--cond_data_dir goes with --instance_data_dir. In a data set, use --cond_image_column.")
        if bool(self.eval_cond_data_dir) != bool(self.cond_data_dir and self.eval_data_dir):
            raise InputError("Beside --cond_data_dir, give --eval_data_dir and --eval_cond_data_dir, or neither.")
        if self.has_sources and self.with_prior_preservation:
            raise InputError("--with_prior_preservation does not work on pairs, as class images have no source.")

    @property
    def has_sources(self) -> bool:
        return bool(self.cond_image_column or self.cond_data_dir)

    @property
    def sample_prompts(self) -> list[str]:
        return self._for_each_image(super().sample_prompts)

    @property
    def final_prompts(self) -> list[str]:
        return self._for_each_image(super().final_prompts)

    def _for_each_image(self, prompts: list[str]) -> list[str]:
        return prompts * len(self.validation_image) if self.validation_image and len(prompts) == 1 else prompts


def open_edit_data(run: Run, model: FlowFamily) -> ImageData:
    """Open and check the pairs, whose first halves come as `batch.sources`. With no flag for those, plain images."""
    options: EditingOptions = model.options
    if not options.has_sources:
        say("Without --cond_image_column or --cond_data_dir, this run learns single images and no edit.")
        return open_dreambooth_data(run, model)
    folders = {}
    for of_targets, of_sources in SOURCE_FOLDERS.items():
        if name := getattr(options, of_sources):
            targets, sources = getattr(options, of_targets), real_path(existing_folder(name, f"--{of_sources}"))
            if sources == real_path(existing_folder(targets, f"--{of_targets}")):
                raise InputError(f"--{of_sources} and --{of_targets} are one folder, so there is no edit to learn.")
            folders[targets] = str(sources)
    sources_are = EditSources(options.cond_image_column or "source", PATCH_SIDE * model.space.downscale, folders)
    extra = ExtraColumns(images={sources_are.column: "--cond_image_column"}, sources=sources_are)
    return open_dreambooth_data(run, model, extra)


def open_validation_sources(model: FlowFamily) -> list[Image.Image]:
    """Read `--validation_image`, each whole and at about the run's resolution."""
    options: EditingOptions = model.options
    names = options.validation_image or ()
    images = (read_given_image(name, "--validation_image", options.background_color) for name in names)
    return [model.fit_source(image, options.image_interpolation_mode) for image in images]


def editing_card(model: FlowFamily) -> CardText | None:
    if not model.options.has_sources:
        return None
    size = model.sample_size()
    lines = [
        "from PIL import Image",
        "",
        f'source = Image.new("RGB", ({size["width"]}, {size["height"]}), "grey")  # put yours here, at about this area',
        adapter_loading(model),
    ]
    given = ", image=source, height=source.height, width=source.width"
    return CardText("A LoRA adapter for editing images", ("lora", EDITING_TAG), "\n".join(lines), given)
