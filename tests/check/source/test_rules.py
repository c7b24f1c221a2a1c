"""What reading says of one trainer, written in many ways. None stands for no finding of that kind."""

import pytest

from tests.check.source.conftest import CLIPPING, HALF, HOOKS, PRUNING, RESUME, between, edited, fixed, verdicts
from tests.support.training import ROOT

GUARD = 'args.mixed_precision == "fp16"'
BOTH = 'args.mixed_precision in ("fp16", "bf16")'
UPCAST = between(f"    if {GUARD}", "\n    def save")
CASTS = "    left.to(dtype)\n    right.to(dtype)\n"
TRAINED = "filter(lambda p: p.requires_grad, [*left.parameters(), *right.parameters()])"
OPTIMIZER = "    optimizer = torch.optim.AdamW(trained)\n"
CLIP = "accelerator.clip_grad_norm_(trained"
IS_LEFT, IS_RIGHT = (f"isinstance(model, type(accelerator.unwrap_model({name})))" for name in ("left", "right"))
LOAD_HOOK = between("    def load", "    accelerator.register_s")
LOOP = "        for batch in loader:\n"
PRUNE, SAVE = (
    between("                # Make", "                path ="),
    between("                path =", "            if step =="),
)
LOOK_UP = '    dtype = {"fp16": torch.half, "bf16": torch.bfloat16}.get(accelerator.mixed_precision, torch.float)\n'
DTYPE = between("    dtype = torch.float32", "    left = T")
SOUND = (GUARD, "True")
VALIDATE = """\
        pipeline = SomePipeline.from_pretrained("base", unet=accelerator.unwrap_model(left))
        pipeline.to(accelerator.device, dtype=dtype)

if __name__"""
SAVING = 'accelerator.save_state(os.path.join(args.output_dir, f"checkpoint-{step}"))\n'
END = "\n\nif __name__"

CASES = {
    "own flag": (HALF, "fixable"),
    "own flag for both": (HALF, "fixable", GUARD, BOTH),
    "only fp16": (HALF, "fixable", GUARD, 'accelerator.mixed_precision == "fp16"'),
    "dtype from a table": (HALF, "fixable", DTYPE, LOOK_UP),
    "guard that does more": (HALF, "fixable", UPCAST, f"{UPCAST}        torch.manual_seed(1)\n"),
    "no upcast": (HALF, "fixable", UPCAST, ""),
    "no upcast, in no function": (HALF, "fixable", UPCAST, "", "def main(args):", 'if __name__ == "__main__":'),
    "no upcast of a part": (HALF, "fixable", UPCAST, "", TRAINED, "left.adapter.parameters()"),
    "no upcast of a whole model": (HALF, "advice", UPCAST, "", TRAINED, "left.parameters()"),
    "cast after prepare": (HALF, "advice", UPCAST, "", CASTS, "", "    os.makedirs", f"{CASTS}    os.makedirs"),
    "the Accelerator's setting": (HALF, None, GUARD, 'accelerator.mixed_precision != "no"'),
    "by dtype": (HALF, None, GUARD, "dtype != torch.float32"),
    "flag with a default": (HALF, None, GUARD, BOTH, "default=None", 'default="no"'),
    "flag copied": (HALF, None, GUARD, BOTH, CASTS, f"{CASTS}    args.mixed_precision = accelerator.mixed_precision\n"),
    "flag decides the cast too": (HALF, None, GUARD, BOTH, "if accelerator.mixed", "if args.mixed"),
    "never cast": (HALF, None, CASTS, ""),
    "cast only if frozen": (HALF, None, UPCAST, "", CASTS, "    if not args.train_left:\n        left.to(dtype)\n"),
    "layers added after the cast": (HALF, None, UPCAST, "    inject(left)\n    right.adapter = Tower()\n"),
    "parts cast back": (HALF, None, UPCAST, "    left.adapter.float()\n    right.adapter.to(torch.float32)\n"),
    "peft upcasts": (HALF, None, CASTS, f"{CASTS}    left = get_peft_model(left)\n    right = get_peft_model(right)\n"),
    "quantized": (HALF, None, CASTS, "    left.to(dtype)\n    left = prepare_model_for_kbit_training(left)\n"),
    "variant": (HALF, None, CASTS, "", "= Tower()", '= Tower.from_pretrained("base", variant="fp16")'),
    "validation casts": (HALF, "advice", *SOUND, END, VALIDATE),
    "validation casts an adapter": (HALF, "fixable", *SOUND, END, VALIDATE, CASTS, "    left.requires_grad_(False)\n"),
    "validation moves": (HALF, None, *SOUND, END, VALIDATE, ", dtype=dtype)", ")"),
    "validation of a copy": (HALF, None, *SOUND, END, VALIDATE, "unet=accelerator.unwrap_model", "unet=deepcopy"),
    "filter": (CLIPPING, "fixable"),
    "generator": (CLIPPING, "fixable", TRAINED, "(p for p in left.parameters())"),
    "parameters": (CLIPPING, "fixable", TRAINED, "left.parameters()"),
    "chained in the loop": (CLIPPING, "fixable", CLIP, f"both = chain(trained, [])\n            {CLIP[:-7]}both"),
    "listed too late": (CLIPPING, "fixable", OPTIMIZER, f"{OPTIMIZER}    trained = list(trained)\n"),
    "frozen before it is read": (CLIPPING, "advice", OPTIMIZER, f"    left.requires_grad_(False)\n{OPTIMIZER}"),
    "list": (CLIPPING, None, TRAINED, f"list({TRAINED})"),
    "listed in time": (CLIPPING, None, OPTIMIZER, f"    trained = list(trained)\n{OPTIMIZER}"),
    "made anew": (CLIPPING, None, CLIP, f"trained = left.parameters()\n            {CLIP}"),
    "one class": (HOOKS, "fixable"),
    "a copy": (HOOKS, "fixable", "right = Tower()", "right = copy.deepcopy(left)"),
    "one branch for both": (HOOKS, "advice", IS_LEFT, "isinstance(model, Tower)", IS_RIGHT, "other"),
    "name by class": (
        *(HOOKS, "advice", LOAD_HOOK, "", between("            if isinstance", "        weights.clear")),
        f'            torch.save(model.state_dict(), "left.pt" if {IS_LEFT} else "right.pt")\n',
    ),
    "made by a function": (HOOKS, None, "right = Tower()", "right = train(left)"),
    "two classes": (HOOKS, None, "right = Tower()", "right = Other()"),
    "classes unknown": (HOOKS, None, "= Tower()", "= AutoModel.from_pretrained(base)"),
    "only one prepared": (HOOKS, None, "prepare(left, right,", "prepare(left,"),
    "by identity": (HOOKS, None, IS_LEFT, "model is left", IS_RIGHT, "model is right"),
    "by class and width": (HOOKS, None, IS_LEFT, f"{IS_LEFT} and model.width == 4"),
    "by position": (
        *(HOOKS, None, LOAD_HOOK, "", IS_RIGHT, "other", "left.pt", "{at}.pt"),
        *("model in models:", "at, model in enumerate(models):"),
    ),
    "epoch again": (RESUME, "advice"),
    "skips by hand": (RESUME, None, LOOP, f"{LOOP}            if seen < step:\n                continue\n"),
    "skips with accelerate": (RESUME, None, "in loader:", "in accelerator.skip_first_batches(loader, done):"),
    "skips with a helper": (RESUME, None, "in loader:", "in rest_of(loader, step):"),
    "sampler is told": (RESUME, None, LOOP, f"        sampler.start_at(step)\n{LOOP}"),
    "saves between epochs": (RESUME, None, "accelerator.save_state(path)", "", END, f"        {SAVING}{END}"),
    "prunes first": (PRUNING, "fixable"),
    "path in the call": (PRUNING, "fixable", SAVE, f"{' ' * 16}{SAVING}"),
    "saves elsewhere": (PRUNING, "advice", "path = os.path.join(args.output_dir,", "path = os.path.join(other,"),
    "saves first": (PRUNING, None, PRUNE + SAVE, SAVE + PRUNE),
    "saves twice": (PRUNING, None, "            step += 1\n", f"            step += 1\n            {SAVING}"),
    "in a helper": (
        *(PRUNING, "advice", PRUNE, "                make_room(args)\n"),
        *("def main", f"def make_room(args):\n{PRUNE}def main"),
    ),
    "clears a temporary folder": (PRUNING, None, PRUNE, '                shutil.rmtree("checkpoint-tmp")\n'),
    "ignored": (CLIPPING, None, ", 1.0)", ", 1.0)  # steadytrain: ignore"),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_a_way_of_writing(name):
    kind, expected, *changes = CASES[name]
    text = edited(*changes)

    assert verdicts(text).get(kind) == expected
    if expected == "fixable":
        assert kind not in verdicts(fixed(text))


def test_our_own_code_raises_no_suspicion():
    assert not [path for path in (ROOT / "examples").rglob("*.py") if verdicts(path.read_text())]
