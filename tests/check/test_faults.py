"""Each kind of fault is found, with its tensors and its line, and nothing else is."""

from pathlib import Path

import pytest

from steadytrain.check.report import KINDS

SCRIPTS = Path(__file__).parent / "scripts"
AT_FAULT = {
    "half_precision_weights": ["model.1.weight", "model.1.bias"],
    "clipping_misses_weights": ["model.weight", "model.bias"],
    "weights_not_trained": ["model.text_query.weight"],
    "checkpoint_loses_weights": ["first.weight", "first.bias"],
    "nonfinite": ["encoder.1.weight", "encoder.1.bias"],
    "leftover_gradients": ["discriminator.weight", "discriminator.bias"],
    "schedule_at_wrong_rate": [],
    "resume_repeats_samples": [],
    "graph_break": [],
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_faulty_script_gets_its_finding(check, device, kind):
    report = check(SCRIPTS / f"{kind}.py", mixed_precision="fp16", compile=kind == "graph_break")
    (finding,) = report.findings
    assert (finding.kind, finding.tensors, report.exit_code) == (kind, AT_FAULT[kind], 1)
    assert finding.code.endswith("# at fault")
    assert finding.code in (SCRIPTS / f"{kind}.py").read_text().splitlines()[finding.line - 1]


HOOKS = """
accelerator = Accelerator()
model = two_layers()
start = copy.deepcopy(model.state_dict())
optimizer = torch.optim.AdamW(model.parameters(), lr=0)
model, optimizer = accelerator.prepare(model, optimizer)
def save(models, weights, folder):
    state = weights.pop()
    {save}
    torch.save(state, folder + "/model.pt")
def load(models, folder):
    model, state = models.pop(), torch.load(folder + "/model.pt", weights_only=True)
    {load}
accelerator.register_save_state_pre_hook(save)
accelerator.register_load_state_pre_hook(load)
while True:
    accelerator.backward(loss_of(model))
    update(optimizer)
"""
LOOP = """
model = two_layers()
optimizer = torch.optim.AdamW(model.parameters())
{setup}
for step in range(100):
    {body}
"""


def hooks(save="pass", load="model.load_state_dict(state)"):
    return HOOKS.format(save=save, load=load)


def loop(*body, setup=""):
    return LOOP.format(setup=setup, body="\n    ".join(body or [BACKWARD, UPDATE]))


BACKWARD, UPDATE = "loss_of(model).backward()", "update(optimizer)"
FIRST, LAST = ["model.0.weight", "model.0.bias"], ["model.2.weight", "model.2.bias"]
VARIANTS = {
    "half_precision_weights": {
        "cast by validation": (
            loop(
                "with torch.autocast('cpu'): loss = loss_of(model)",
                "loss.backward(); update(optimizer)",
                "if step == 4: model[2].to(torch.bfloat16)",
            ),
            LAST,
            "cast after",
        ),
        "cast by the load hook": (hooks(load="model.load_state_dict(state); model[0].half()"), FIRST, "loading"),
    },
    "clipping_misses_weights": {
        "one layer": (loop(BACKWARD, "clip_grad_norm_(model[0].parameters(), 1)", UPDATE), LAST, "2 of the 4"),
        "by value": (loop(BACKWARD, "nn.utils.clip_grad_value_(model[2].parameters(), 1)", UPDATE), FIRST, "misses"),
        "in a closure": (
            loop(
                "optimizer.step(lambda: (loss_of(model).backward(), clip_grad_norm_(model[0].parameters(), 1)))",
                "optimizer.zero_grad()",
            ),
            LAST,
            "2 of the 4",
        ),
        "too late": (
            loop(BACKWARD, "optimizer.step(); clip_grad_norm_(model.parameters(), 1); optimizer.zero_grad()"),
            FIRST + LAST,
            "does not come between",
        ),
        "used up by the first step": (
            loop(BACKWARD, "clip_grad_norm_(once, 1)", UPDATE, setup="once = model.parameters()"),
            FIRST + LAST,
            "no tensors",
        ),
    },
    "weights_not_trained": {
        "detached": (
            loop(setup="model[1].register_forward_hook(lambda module, given, output: output.detach())"),
            FIRST,
            "no gradient",
        ),
        "left out": (loop(setup="optimizer = torch.optim.SGD(model[0].parameters())"), LAST, "no optimizer holds"),
        "left out, with a gradient that piles up until it overflows": (
            loop(
                "(loss_of(model) + (3e4 * extra.float()).sum()).backward()",
                UPDATE,
                setup="extra = nn.Parameter(torch.ones(1).half())",
            ),
            ["extra"],
            "no optimizer holds",
        ),
        "both factors start at zero": (
            loop(setup="for p in (model[0].weight, model[0].bias, model[2].weight): nn.init.zeros_(p)"),
            [*FIRST, "model.2.weight"],
            "no gradient",
        ),
    },
    "checkpoint_loses_weights": {
        "a part is dropped": (
            hooks("del state['2.bias']", "model.load_state_dict(state, strict=False)"),
            ["model.2.bias"],
            "1 of the 4",
        ),
        "the first weights come back": (hooks(load="model.load_state_dict(start)"), FIRST + LAST, "does not restore"),
        "new tensors take their place": (
            hooks(load="model.load_state_dict(state, assign=True)"),
            FIRST + LAST,
            "does not restore",
        ),
        "rounded": (hooks("state = {key: value.bfloat16() for key, value in state.items()}"), FIRST + LAST, "rounded"),
        "loading raises": (hooks(load="model.load_state_dict(state['unet'])"), FIRST + LAST, "KeyError: 'unet'"),
        "unknown to accelerate": (
            loop(
                "(loss_of(model) * scale.exp()).backward(); update(optimizer)",
                "if step == 15: accelerator.save_state('checkpoint')",
                setup="scale = nn.Parameter(torch.zeros(())); optimizer.add_param_group({'params': scale})\n"
                "accelerator = Accelerator(); model, optimizer = accelerator.prepare(model, optimizer)",
            ),
            ["scale"],
            "1 of the 5",
        ),
    },
    "leftover_gradients": {
        "never cleared": (loop(BACKWARD, "optimizer.step()"), FIRST + LAST, "the step before"),
        "a generator's output that is not detached": (
            loop(
                "loss_of(model).backward(); update(for_last)",
                "(-loss_of(model)).backward(); update(for_first)",
                "for_last.zero_grad()",
                setup="for_first, for_last = (torch.optim.SGD(model[i].parameters()) for i in (0, 2)); del optimizer",
            ),
            FIRST,
            "another optimizer",
        ),
    },
    "nonfinite": {
        "the formula": (loop("(-loss_of(model)).log().backward()", UPDATE), [], "the formula"),
        "the data": (
            loop("model(torch.ones(8, 4) / (3 - step)).sum().backward()", UPDATE),
            FIRST,
            "at step 4. The first bad value is in the input of model.0",
        ),
        "only the gradient": (
            loop(setup="model[1].forward = lambda x: x + (x - x).sqrt()"),
            FIRST,
            "SqrtBackward0, in model.1",
        ),
        "the loss scaler skips every step": (
            loop(
                "scaler.scale(loss_of(model)).backward(); scaler.step(optimizer); scaler.update(); model.zero_grad()",
                setup="model[1].forward = lambda x: x + (x - x).sqrt(); scaler = torch.amp.GradScaler()",
            ),
            FIRST,
            "SqrtBackward0, in model.1",
        ),
        "the script gives up by itself": (
            loop("assert loss_of(model).isfinite()", setup="model[2].bias.data += torch.inf"),
            LAST,
            "output of model.2",
        ),
    },
}


@pytest.mark.parametrize(("kind", "variant"), [(kind, variant) for kind in VARIANTS for variant in VARIANTS[kind]])
def test_other_ways_to_the_same_faults(check_text, kind, variant):
    script, tensors, words = VARIANTS[kind][variant]
    (finding,) = check_text(script).findings
    assert (finding.kind, finding.tensors) == (kind, tensors)
    assert words in finding.summary


def test_the_loss_scalers_error_does_not_hide_other_faults(check_text):
    script = hooks(load="pass").replace("two_layers()", "two_layers().half()")
    report = check_text(script, mixed_precision="fp16")
    assert [finding.kind for finding in report.findings] == ["half_precision_weights", "checkpoint_loses_weights"]
    assert report.error is None


def test_the_precision_decides_whether_a_fault_shows(check):
    half = SCRIPTS / "half_precision_weights.py"
    assert "bfloat16" in check(half, mixed_precision="bf16").findings[0].summary
    assert check(half, "--upcast", mixed_precision="fp16").exit_code == 0
    assert check(SCRIPTS / "nonfinite.py", mixed_precision="bf16").exit_code == 0


@pytest.mark.parametrize(
    ("settings", "kind", "words"),
    [
        ({}, "graph_break", "--compile"),
        ({}, "checkpoint_loses_weights", "no save or load hooks"),
        ({}, "clipping_misses_weights", "No clipping"),
        ({}, "half_precision_weights", "no validation"),
        ({"mixed_precision": "fp16"}, "half_precision_weights", "reached no Accelerator"),
        ({"steps": 1}, "weights_not_trained", "start at zero"),
    ],
)
def test_what_was_not_seen_is_listed_and_is_no_pass(check_text, settings, kind, words):
    report = check_text(loop(setup="nn.init.zeros_(model[2].weight)"), **settings)
    assert words in {item.kind: item.reason for item in report.not_checked}[kind]
    assert kind not in report.passed
    assert not report.findings
