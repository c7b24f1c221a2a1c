"""Trained models that are cast to half precision, before the training or by its validation, and not cast back."""

from __future__ import annotations

import ast
import re
from typing import Iterator

from steadytrain.check.source.hooks import hooks
from steadytrain.check.source.launches import HALF, Launch, launches
from steadytrain.check.source.script import (
    Edit,
    Node,
    Script,
    Suspicion,
    arguments,
    called,
    calls,
    dotted,
    mentions,
    names,
    receiver,
    stored,
    unwrapped,
    walk,
)

KIND = "half_precision_weights"
COST = 'fp16 stops with "Attempting to unscale FP16 gradients", and bf16 rounds small updates away.'
OPTIMIZERS = r"(?i)\w*adam\w*|sgd|prodigy|adafactor|lion|rmsprop|optimizer_cl\w+|(get|create|build)_optimizer"
# What can be done to a model without adding float32 tensors to it. An adapter of add_adapter takes its layer's dtype.
KEEPS_DTYPE = r"to|train|eval|requires_grad_|(named_)?parameters|add_adapter|\w*enable\w*|prepare|print|\w*unwrap\w*"
UPCAST = """\
# What the optimizer updates must be float32, however mixed precision was asked for.
for {group} in {optimizer}.param_groups:
\tfor {param} in {group}["params"]:
\t\tif {param}.requires_grad:
\t\t\t{param}.data = {param}.data.float()"""
CAST_OTHERS = """\
for {part} in {pipeline}.components.values():
\tif isinstance({part}, torch.nn.Module) and not getattr({part}, "is_quantized", False):
\t\t# A model that is partly trained is left out, because its trained weights must stay float32.
\t\tif len({{p.requires_grad for p in {part}.parameters()}}) == 1:
\t\t\t{part}.to(dtype={dtype})"""


def missing_upcasts(script: Script) -> Iterator[Suspicion]:
    for optimizer, loop, models in _trainings(script):
        setup = [node for node in script.beside(loop) if isinstance(node, (ast.Call, ast.Assign))]
        setup = [node for node in setup if node.lineno < loop.lineno]
        faults = [
            (launch, model, *found)
            for launch in (launches(script) if models else [])
            for model in models
            if (found := _left_in_half(launch, model, setup))
        ]
        if not faults:
            continue
        launch, model, cast, skipped = min(faults, key=lambda fault: fault[2].lineno)
        guards = [_guard(launch, upcasts[0]) if upcasts else None for launch, _, _, upcasts in faults]
        if all(guards) and script.accelerator(guards[0]):
            edits = _widen_guards(script, [fault[0] for fault in faults])
        else:
            edits = _add_upcast(script, optimizer, loop, {fault[1]: fault[2] for fault in faults})
        why = "this upcast is skipped" if skipped else "nothing casts it back"
        yield Suspicion(
            KIND,
            (_guard(launch, skipped[0]) or skipped[0]) if skipped else cast,
            f"With {launch}, {model} is trained in half precision: line {cast.lineno} casts it, and {why}.",
            COST,
            "Before the training, whatever the precision and wherever it was set:\n"
            f"for p in {model}.parameters():\n    if p.requires_grad: p.data = p.data.float()",
            edits,
        )


def casts_in_validation(script: Script) -> Iterator[Suspicion]:
    for _, loop, models in _trainings(script):
        for built in calls(walk(loop), r"from_pretrained|\w*[Pp]ipeline"):
            assignment = script.parent[built]
            shared = [name for name in map(unwrapped, arguments(built)) if name in models]
            if not (shared and "pipeline" in dotted(built.func).lower() and isinstance(assignment, ast.Assign)):
                continue
            later = [node for node in walk(loop) if getattr(node, "lineno", 0) > built.end_lineno]
            for cast, dtype in _pipeline_casts(script, dotted(assignment.targets[0]), later):
                launch = next((item for item in launches(script) if item.value(dtype) in HALF), None)
                after = [node for node in script.beside(cast) if getattr(node, "lineno", 0) > cast.lineno]
                if launch and not any(_is_upcast(launch, node) for node in (later if cast in later else later + after)):
                    yield Suspicion(
                        KIND,
                        cast,
                        f"Validation casts its pipeline to half precision, and with it {shared[0]}, which is trained.",
                        COST,
                        "Cast only the models that are not trained, and validate under torch.autocast.",
                        _cast_others(script, cast) if all(_is_frozen(script, name) for name in shared) else [],
                    )


def _trainings(script: Script) -> Iterator[tuple[Node, Node, list[str]]]:
    """For each optimizer: its last assignment, the loop that trains, and the models whose parameters it is given."""
    assignments: dict[tuple[str, Node], list[Node]] = {}
    for call in calls(script.calls, OPTIMIZERS):
        if isinstance(assignment := script.parent[call], ast.Assign) and not script.loops(call):
            steps = [item for item in calls(script.beside(call), "backward") if item.lineno > call.lineno]
            for loop in [script.loops(step)[-1] for step in steps if script.loops(step)][:1]:
                assignments.setdefault((dotted(assignment.targets[0]), loop), []).append(assignment)
    for (_, loop), found in assignments.items():
        given = [argument for assignment in found for argument in arguments(assignment.value)]
        models = {receiver(call) for call in calls(script.origins(*given), "(named_)?parameters")}
        models |= {name.rpartition(".")[0] for name in models}  # a part is cast with its whole
        yield found[-1], loop, sorted(models - {"", "self"})


def _dtype_of(launch: Launch, call: Node) -> object:
    """What a call such as `to`, `half` or `from_pretrained` casts to, or None."""
    if called(call) in ("half", "bfloat16", "float"):
        return {"half": "fp16", "bfloat16": "bf16", "float": "fp32"}[called(call)]
    if called(call) not in ("to", "from_pretrained"):
        return None
    values = [launch.value(argument) for argument in arguments(call)]
    dtypes = [value.get("dtype") if isinstance(value, dict) else value for value in values]
    named = [not isinstance(argument, ast.Constant) for argument in arguments(call)]  # unlike variant="fp16"
    return next((dtype for at, dtype in enumerate(dtypes) if named[at] and dtype in (*HALF, "fp32")), None)


def _is_upcast(launch: Launch, node: Node) -> bool:
    if called(node) == "cast_training_params":
        return all(launch.value(argument) not in HALF for argument in arguments(node))
    if isinstance(node, ast.Assign) and getattr(node.targets[0], "attr", "") == "data":
        return _dtype_of(launch, node.value) == "fp32"
    if not isinstance(node, ast.Call):
        return False
    if helper := launch.script.function(node.func):
        return any(_is_upcast(launch, item) for item in walk(helper) if isinstance(item, ast.Assign))
    whole = launch.script.parent[node]
    is_in_place = isinstance(whole, ast.Expr) or receiver(node) in map(dotted, getattr(whole, "targets", []))
    return is_in_place and _dtype_of(launch, node) == "fp32"


def _left_in_half(launch: Launch, model: str, setup: list[Node]) -> tuple[Node, list[Node]] | None:
    """The cast that leaves the model in half precision, and the upcasts that this launch skips."""
    script = launch.script

    def is_of_model(call: Node) -> bool:
        return receiver(call) == model or model in map(dotted, getattr(script.parent[call], "targets", []))

    casts = [node for node in setup if isinstance(node, ast.Call) and is_of_model(node)]
    casts = [call for call in casts if _dtype_of(launch, call) in HALF and launch.reaches(call) is not False]
    if not casts:
        return None
    cast = casts[-1]
    later = [node for node in setup if node.lineno > cast.end_lineno]
    upcasts = [node for node in later if _is_upcast(launch, node)]
    upcasts = [node for node in upcasts if model in map(dotted, script.origins(node))]
    # peft makes these adapters float32 by itself, those of get_peft_model from version 0.12 on.
    by_peft = calls(later, "get_peft_model") + list(filter(launch.reaches, calls(later, r"prepare_model_for_\w+")))
    if any(launch.reaches(node) is not False for node in upcasts) or any(model in names(call) for call in by_peft):
        return None
    if upcasts:
        return cast, upcasts
    # With no upcast to show what the author meant, the cast must always run, and nothing unknown may follow it.
    unknown = [node for node in later if isinstance(node, ast.Call) and not re.fullmatch(KEEPS_DTYPE, called(node))]
    is_changed = any(
        (receiver(call) + ".").startswith(f"{model}.") or model in map(dotted, arguments(call)) for call in unknown
    ) or any(name.startswith(f"{model}.") for name in stored(walk(*later)))
    has_master_copy = mentions("(?i)kahan|stochastic_round|master_(weight|param)|DeepSpeedPlugin", script.nodes)
    is_sure = any(launch.reaches(call) for call in casts) and not has_master_copy
    return (cast, []) if is_sure and (_has_adapter(script, model) or not is_changed) else None


def _has_adapter(script: Script, model: str) -> bool:
    return any(receiver(call) == model for call in calls(script.calls, "add_adapter"))


def _is_frozen(script: Script, model: str) -> bool:
    """Whether the script freezes the whole model, before it adds or thaws a part."""
    settings = [call for call in calls(script.calls, "requires_grad_") if receiver(call) == model]
    return any(getattr(call.args[0], "value", None) is False for call in settings if call.args)


def _guard(launch: Launch, upcast: Node) -> Node:
    """The `if` that skips the upcast, if it asks only for the precision and does nothing else. Otherwise None."""
    for branch, wanted in launch.script.conditions(upcast):
        if launch.holds(branch.test) is (not wanted):
            inside = walk(*branch.body)
            allowed = r"cast_training_params|append|extend|(named_)?parameters|to|float|unwrap_model|filter|list"
            is_plain = all(re.fullmatch(allowed, called(node)) for node in inside if isinstance(node, ast.Call))
            is_plain &= all(re.search(r"model|^_$|^p$|param|name|\.data$", name) for name in stored(inside))
            return branch if is_plain and isinstance(branch.test, ast.Compare) and not branch.orelse else None
    return None


def _widen_guards(script: Script, failing: list[Launch]) -> list[Edit]:
    """Those in a load hook too, if it casts or replaces anything."""
    upcasts = [node for node in script.nodes if _is_upcast(failing[0], node)]
    for hook in map(walk, hooks(script, "load")):
        if not calls(hook, r"to|half|bfloat16|load_lora\w*"):
            upcasts = [node for node in upcasts if node not in hook]
    guards = {_guard(launch, upcast) for launch in failing for upcast in upcasts} - {None}
    return [
        script.replace(guard.test, f'{name}.mixed_precision in ("fp16", "bf16")')
        for guard in guards
        if (name := script.accelerator(guard)) and mentions("mixed_precision|dtype", script.origins(guard.test))
    ]


def _add_upcast(script: Script, optimizer: Node, loop: Node, casts: dict[str, Node]) -> list[Edit]:
    """Only for a small part of a model, since a whole one may not fit, and only where the two dtypes can meet."""
    last = max(optimizer, *casts.values(), key=script.span)
    around = set(script.ancestors(loop))
    statement = next(item for item in (last, *script.ancestors(last)) if script.parent[item] in around)
    given = script.origins(optimizer.value)
    for model, cast in casts.items():
        prepared = [call for call in calls(script.beside(cast), "prepare") if model in names(call)]
        if any(call.lineno <= statement.end_lineno for call in prepared):  # DDP would lose hold of the tensors
            return []
        is_part = mentions("^requires_grad$", given) or model not in map(receiver, calls(given, "parameters"))
        has_autocast = prepared and _dtype_of(Launch(script, "no", "no"), cast) not in HALF
        if not (_has_adapter(script, model) or (is_part and has_autocast)):
            return []
    name = dotted(optimizer.targets[0])
    is_set = name in names(*(item for item in script.block(statement) if isinstance(item, (ast.Assign, ast.Expr))))
    if not (is_set and script.stands_alone(statement)) or mentions("DummyOptim", script.nodes):
        return []
    code = UPCAST.format(optimizer=name, group=script.unused("group"), param=script.unused("trained"))
    return [script.insert_after(statement, code)]


def _pipeline_casts(script: Script, pipeline: str, nodes: list[Node]) -> Iterator[tuple[Node, Node]]:
    """Each `pipeline.to(...)`, here or in a function that is given the pipeline, with each of its arguments."""
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        if called(call) == "to" and receiver(call) == pipeline:
            yield from ((call, dtype) for dtype in _dtype_arguments(call))
        elif pipeline in map(dotted, arguments(call)) and (function := script.function(call.func)):
            given = {item.arg: call.args[at] for at, item in enumerate(function.args.args[: len(call.args)])}
            given.update({keyword.arg: keyword.value for keyword in call.keywords})
            for cast in calls(walk(function), "to"):
                if dotted(given.get(receiver(cast))) == pipeline:
                    yield from ((cast, given.get(dotted(dtype), dtype)) for dtype in _dtype_arguments(cast))


def _dtype_arguments(cast: Node) -> list[Node]:
    positional = [item for item in cast.args if re.search("dtype|float16", dotted(item))]
    return positional + [keyword.value for keyword in cast.keywords if keyword.arg == "dtype"]


def _cast_others(script: Script, cast: Node) -> list[Edit]:
    """Casting back afterwards would round the weights, and detach them from DDP's hooks."""
    statement, pipeline, dtype = script.statement(cast), receiver(cast), _dtype_arguments(cast)[0]
    is_whole = getattr(statement, "value", None) is cast and names(*getattr(statement, "targets", [])) <= {pipeline}
    if not (is_whole and script.stands_alone(statement) and "torch" in map(dotted, script.nodes)):
        return []
    rest = [script.text(item) for item in cast.args if item is not dtype]
    rest += [f"{item.arg}={script.text(item.value)}" for item in cast.keywords if item.value is not dtype]
    code = CAST_OTHERS.format(part=script.unused("part"), pipeline=pipeline, dtype=script.text(dtype))
    code += f"\n{pipeline}.to({', '.join(rest)})" if rest else ""
    return [script.replace_lines(statement.lineno, statement.end_lineno, script.like(statement, code))]
