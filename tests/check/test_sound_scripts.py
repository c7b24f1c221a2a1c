"""A sound script gets no finding."""

import pytest

from steadytrain.check.report import KINDS
from tests.support.image_models import make_overflow_in_fp16, tiny_vae
from tests.support.speech import parler_arguments, tiny_parler, write_clips
from tests.support.training import script_path

SOUND = {
    "LoRA with warm-up from zero, accumulation and EMA": """
        base, down, up = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 2, False), nn.Linear(2, 4, False)
        nn.init.zeros_(up.weight)
        model = nn.ModuleList([base, down, up])
        average = torch.optim.swa_utils.AveragedModel(model)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 500)
        while True:
            for _ in range(3):
                loss_of(lambda x: base(x) + up(down(x))).backward()
            clip_grad_norm_([down.weight, up.weight], 1)
            update(optimizer); schedule.step(); average.update_parameters(model)
    """,
    "a chain of layers that start at zero": """
        layers, gates = [nn.Linear(4, 4) for _ in range(4)], [nn.Linear(4, 4) for _ in range(4)]
        for gate in gates: nn.init.zeros_(gate.weight)
        model = nn.Sequential(*(part for pair in zip(layers, gates) for part in pair))
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 100)
        while True:
            loss_of(model).backward(); update(optimizer); schedule.step()
    """,
    "two optimizers, each clipped in its turn": """
        model = two_layers()
        optimizers = [torch.optim.AdamW(model[0].parameters()), torch.optim.SGD(model[2].parameters())]
        while True:
            loss_of(model).backward()
            for optimizer in optimizers:
                clip_grad_norm_(optimizer.param_groups[0]["params"], 1); update(optimizer)
    """,
    "a GAN with a gradient penalty, that clips only its critic": """
        maker, critic = two_layers(), two_layers()
        for_maker, for_critic = torch.optim.Adam(maker.parameters()), torch.optim.Adam(critic.parameters())
        for step in range(1000):
            real = torch.randn(8, 4, requires_grad=True)
            (slope,) = torch.autograd.grad(critic(real).sum(), real, create_graph=True)
            for_critic.zero_grad(); (loss_of(critic) + slope.square().mean()).backward()
            clip_grad_norm_(critic.parameters(), 1); for_critic.step()
            if step % 5 == 4:
                loss_of(lambda x: critic(maker(x))).backward(); update(for_maker)
    """,
    "a trunk that collects the losses of a head with an optimizer of its own": """
        trunk, head = two_layers(), two_layers()
        for_trunk, for_head = torch.optim.Adam(trunk.parameters()), torch.optim.Adam(head.parameters())
        while True:
            loss_of(lambda x: head(trunk(x))).backward(); update(for_head)
            loss_of(trunk).backward(); update(for_trunk)
    """,
    "one loss, and optimizers that step at different intervals": """
        model = two_layers()
        often, seldom = torch.optim.Adam(model[0].parameters()), torch.optim.Adam(model[2].parameters())
        for step in range(1000):
            loss_of(model).backward(); update(often, *[seldom] * (step % 3 == 2))
    """,
    "a rare branch, a teacher and a measured norm": """
        model, teacher, empty = two_layers(), two_layers(), nn.Parameter(torch.randn(4))
        optimizer = torch.optim.AdamW([*model.parameters(), empty])
        for step in range(1000):
            with torch.no_grad(): target = teacher(torch.randn(8, 4))
            loss_of(lambda x: model(x + empty if step == 17 else x) - target).backward()
            clip_grad_norm_(model[0].parameters(), float("inf"))
            update(optimizer)
    """,
    "float32 copies of a bf16 model": """
        model = two_layers().bfloat16()
        copies = [p.detach().float().requires_grad_() for p in model.parameters()]
        optimizer = torch.optim.AdamW(copies)
        while True:
            loss_of(lambda x: model(x.bfloat16())).backward()
            for p, c in zip(model.parameters(), copies): c.grad, p.grad = p.grad.float(), None
            clip_grad_norm_(copies, 1); update(optimizer)
            for p, c in zip(model.parameters(), copies): p.data.copy_(c)
    """,
    "a loss scale that has to come down, and a mask of minus infinity": """
        class Mask(nn.Module):
            def forward(self, x): return torch.full((len(x), len(x)), -torch.inf).triu(1)
        model, mask, scaler = two_layers(), Mask(), torch.amp.GradScaler()
        optimizer = torch.optim.AdamW(model.parameters())
        while True:
            with torch.autocast("cuda"):
                loss = 1000 * loss_of(lambda x: model(mask(x).softmax(1) @ x))
            scaler.scale(loss).backward(); scaler.unscale_(optimizer); clip_grad_norm_(model.parameters(), 1)
            scaler.step(optimizer); scaler.update(); optimizer.zero_grad()
    """,
    "reentrant activation checkpoints and sparse gradients": """
        from torch.utils.checkpoint import checkpoint
        table, model = nn.Embedding(9, 4, sparse=True), two_layers()
        optimizers = torch.optim.SparseAdam(table.parameters()), torch.optim.Adam(model.parameters(), fused=True)
        while True:
            checkpoint(model, table(torch.randint(9, (8,))), use_reentrant=True).square().mean().backward()
            update(*optimizers)
    """,
    "a closure, and a cast for export at the end": """
        model = two_layers()
        optimizer = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=2)
        def closure():
            optimizer.zero_grad(); loss = loss_of(model); loss.backward(); return loss
        for _ in range(3): optimizer.step(closure)
        model.half()
    """,
    "accumulation whose last pass is in a closure, as in Lightning": """
        model = two_layers()
        optimizer = torch.optim.AdamW(model.parameters())
        def closure():
            loss_of(model).backward(); clip_grad_norm_(model.parameters(), 1)
        while True:
            optimizer.zero_grad(); loss_of(model).backward(); optimizer.step(closure=closure)
    """,
    "a step inside the backward pass": """
        model = two_layers()
        optimizers = {p: torch.optim.Adam([p]) for p in model.parameters()}
        for p in optimizers: p.register_post_accumulate_grad_hook(lambda p: update(optimizers[p]))
        while True: loss_of(model).backward()
    """,
    "a probe of the whole model before a part is trained": """
        model = two_layers()
        loss_of(model).backward(); model.zero_grad(); model[0].requires_grad_(False)
        optimizer = torch.optim.AdamW(model.parameters())
        while True: loss_of(model).backward(); update(optimizer)
    """,
    "a process for each device": """
        def main(rank, model):
            optimizer = torch.optim.AdamW(model.parameters())
            for _ in range(20): loss_of(model).backward(); update(optimizer)
        if __name__ == "__main__": torch.multiprocessing.spawn(main, (two_layers(),), nprocs=1)
    """,
    "transformers' Trainer": """
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        model = GPT2LMHeadModel(GPT2Config(vocab_size=9, n_positions=4, n_embd=8, n_layer=1, n_head=1))
        rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(9, (40, 4))]
        settings = TrainingArguments("out", max_steps=99, warmup_steps=5, save_steps=3, save_total_limit=1)
        Trainer(model, settings, train_dataset=rows).train()
    """,
}


@pytest.mark.parametrize("name", SOUND)
def test_a_plain_script(check_text, name):
    report = check_text(SOUND[name])
    assert (report.findings, report.error) == ([], None)
    assert report.steps >= 3
    assert "nonfinite" in report.passed


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["no", "fp16", "bf16"])
def test_an_accelerate_script_with_the_suggested_fix_passes(check_text, precision):
    script = """
        from steadytrain.api import checkpoint_by_role
        accelerator = Accelerator(gradient_accumulation_steps=2)
        model = two_layers()
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        checkpoint_by_role(accelerator, {"model": model})
        while True:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model))
                if accelerator.sync_gradients: accelerator.clip_grad_norm_(model.parameters(), 1)
                update(optimizer)
            with torch.no_grad(): loss_of(model)
    """
    report = check_text(script, mixed_precision=precision, compile=precision == "no", steps=3)
    assert report.passed == [*KINDS[:6], *["graph_break"] * (precision == "no")]
    assert report.steps == 3


def test_trying_a_checkpoint_leaves_the_run_as_it_was(check_text, capfd):
    script = """
        accelerator = Accelerator()
        model, inputs = two_layers(), torch.randn(8, 4)
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        if sys.argv[1:]: accelerator.register_load_state_pre_hook(lambda models, folder: models.pop().half())
        for _ in range(4):
            accelerator.backward(loss := model(inputs).square().mean()); update(optimizer)
        os.write(2, f"loss {loss.item()}\\n".encode())
    """
    assert check_text(script, "--faulty").findings
    assert not check_text(script).findings
    tried, untouched = (line for line in capfd.readouterr().err.splitlines() if line.startswith("loss "))
    assert tried == untouched


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["lora", "full", "sdxl", "sd3", "flux", "controlnet", "parler"])
def test_our_own_trainers(check, flags, tmp_path, trainer):
    if trainer == "parler":
        model, clips = tiny_parler(tmp_path / "model"), write_clips(tmp_path / "clips")
        arguments = parler_arguments(model_name_or_path=model, train_dataset_name=clips, output_dir=tmp_path / "out")
        arguments += ["--max_steps=100"]
    else:
        changes = {
            "max_train_steps": 100,
            "checkpointing_steps": 2,
            "checkpoints_total_limit": 1,
            "max_grad_norm": 1e-4,
        }
        if trainer in ("sdxl", "sd3"):
            changes |= {"train_text_encoder": True}
        if trainer == "sdxl":
            make_overflow_in_fp16(tiny_vae()).save_pretrained(tmp_path / "vae")
            changes |= {"pretrained_vae_model_name_or_path": tmp_path / "vae"}
        arguments = flags(trainer, **changes)

    report = check(script_path(trainer), *arguments, mixed_precision="fp16", steps=3, compile=trainer == "parler")

    assert (report.findings, report.error, report.steps) == ([], None, 3)
    assert {"clipping_misses_weights", "weights_not_trained", "nonfinite"} <= set(report.passed)
    assert not (tmp_path / "out").exists()
