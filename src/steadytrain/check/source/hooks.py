"""Checkpoint hooks that go by a model's class where two models have the same, or that load into a new adapter."""

from __future__ import annotations

import ast
import re
from typing import Iterator

from steadytrain.check.source.script import (
    Edit,
    Node,
    Script,
    Suspicion,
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

KIND = "checkpoint_loses_weights"
COST = "A resumed run fails, or goes on without what a model had learned."
# SD3's scripts read their encoders' classes from the model's files. Its first two have one class, and these widths.
SD3_CLASS = "CLIPTextModelWithProjection"
SD3_ENCODERS = {768: r"text_encoder(_one|_?1)?", 1280: r"text_encoder(_two|_?2)"}
IN_PLACE = """\
def {name}(model, tensors, prefix):  # into the adapter that the optimizer holds
\tfor key in (key for key in tensors if key.startswith(prefix) and model is not None):
\t\tname = key[len(prefix) :].replace(".lora_linear_layer.", ".lora.")
\t\tname = name.replace(".lora.down.", ".lora_A.").replace(".lora.up.", ".lora_B.")
\t\tmodel.get_parameter(name.replace(".weight", ".default.weight")).data.copy_(tensors[key])
"""


def hooks_by_class(script: Script) -> Iterator[Suspicion]:
    for kind, twins in _prepared_by_class(script).items():
        faults: list[Node] = []
        edits: list[Edit] = []
        is_certain = len(twins) > 1
        for hook in hooks(script, "save|load") if is_certain else []:
            tests = [call for call in calls(walk(hook), "isinstance") if _matches(call, kind, twins)]
            if len({_model_of(test) for test in tests} - {""}) > 1 and _are_one_chain(script, tests):
                faults.append(tests[1])
                is_certain &= sorted(map(_model_of, tests)) == sorted(twins)
                edits += [_by_identity(script, test, test, _model_of(test)) for test in tests]
            elif widths := _width_tests(script, hook, twins) if kind == SD3_CLASS and tests else {}:
                edits += [_by_identity(script, test, tests[-1], model) for test, model in widths.items()]
            elif blind := [test for test in tests if not _looks_closer(script, test)] or _class_names(script, hook):
                faults.append(blind[0])
                is_certain = False
        if faults:
            yield Suspicion(
                KIND,
                faults[0],
                f"The hooks tell models apart by class, but {' and '.join(twins)} are each a {kind}.",
                COST,
                "In the save hook and in the load hook, give each of them a branch and a name of its own:\n"
                f"if accelerator.unwrap_model(model) is accelerator.unwrap_model({twins[0]}):",
                edits if is_certain and all(edit.text for edit in edits) else [],
            )


def second_adapters(script: Script) -> Iterator[Suspicion]:
    for hook in hooks(script, "load") if calls(script.calls, "add_adapter") else []:
        loads = sorted(calls(walk(hook), "load_lora_into_(unet|transformer|text_encoder)"), key=script.span)
        if loads and not mentions("adapter_name|delete_adapter|set_peft_model_state_dict", walk(hook)):
            yield Suspicion(
                KIND,
                loads[0],
                f"{called(loads[0])} adds a second adapter, and the optimizer still holds the first.",
                COST,
                "Give the saved tensors peft's names, and load them in place with peft.set_peft_model_state_dict.",
                _load_in_place(script, hook, loads),
            )


def _load_in_place(script: Script, hook: Node, loads: list[Node]) -> list[Edit]:
    first, helper = hook.body[0], script.unused("load_in_place")
    if mentions("use_dora|adapter_name|modules_to_save", walk(*calls(script.calls, "LoraConfig|add_adapter"))):
        return []
    if ast.get_docstring(hook) or script.indent(first).strip() or not calls(walk(hook), "lora_state_dict"):
        return []
    edits = [script.replace_lines(first.lineno, first.lineno - 1, script.like(first, IN_PLACE.format(name=helper)))]
    for load in loads:
        role = called(load)[len("load_lora_into_") :]
        model = next((dotted(keyword.value) for keyword in load.keywords if keyword.arg == role), "")
        if not (model and load.args):
            return []
        role += "_2" * bool(role == "text_encoder" and re.search("two|2", model))
        edits.append(script.replace(load, f'{helper}({model}, {script.text(load.args[0])}, "{role}.")'))
    return edits


def hooks(script: Script, stage: str) -> list[Node]:
    registered = calls(script.calls, f"register_({stage})_state_pre_hook")
    return [hook for call in registered if call.args and (hook := script.function(call.args[0]))]


def _prepared_by_class(script: Script) -> dict[str, list[str]]:
    """accelerate gives the hooks only the models that it prepared."""
    models: dict[str, list[str]] = {}
    for call in calls(script.calls, "prepare|prepare_model") if hooks(script, "save|load") else []:
        for model in filter(dotted, call.args):
            kind = _class_of(script, model)
            if kind and not re.search("Loader|Adam|SGD|LR", kind) and dotted(model) not in models.get(kind, []):
                models.setdefault(kind, []).append(dotted(model))
    return models


def _class_of(script: Script, model: Node) -> str:
    kinds = set()
    for value in script.values(model):
        while called(value) in ("to", "eval", "train", "requires_grad_") and isinstance(value.func, ast.Attribute):
            value = value.func.value
        if called(value) == "deepcopy":
            kinds.add(_class_of(script, value.args[0]))
        elif called(value) != "prepare":
            maker = receiver(value).rpartition(".")[2] if called(value).startswith("from_") else called(value)
            kinds.add(maker if re.match("(?!Auto)[A-Z]", maker) else "")
    if len(kinds) == 1 and all(kinds):
        return kinds.pop()
    is_encoder = any(re.fullmatch(pattern, dotted(model)) for pattern in SD3_ENCODERS.values())
    is_sd3 = any(dotted(node) in ("SD3Transformer2DModel", "StableDiffusion3Pipeline") for node in script.nodes)
    return SD3_CLASS if is_encoder and is_sd3 else ""


def _example(test: Node) -> Node:
    """The `x` of `isinstance(model, type(x))` or of `isinstance(model, x.__class__)`, or None."""
    kind = test.args[1]
    return kind.args[0] if called(kind) == "type" else kind.value if getattr(kind, "attr", "") == "__class__" else None


def _model_of(test: Node) -> str:
    return unwrapped(_example(test))


def _matches(test: Node, kind: str, twins: list[str]) -> bool:
    if len(test.args) != 2:
        return False
    return _model_of(test) in twins or any(name.rpartition(".")[2] == kind for name in names(test.args[1]))


def _are_one_chain(script: Script, tests: list[Node]) -> bool:
    """Whether the first of these tests takes every model that is meant for the others."""
    first = script.statement(tests[0])
    later_are_else = all((first, False) in script.conditions(test) for test in tests[1:])
    return later_are_else and not _asks_more(first.test)


def _asks_more(test: Node) -> bool:
    return any(isinstance(node, ast.Compare) for node in walk(test)) or bool(calls(walk(test), "hasattr|getattr"))


def _looks_closer(script: Script, test: Node) -> bool:
    """Whether the branch of a class test may tell its models apart in another way, such as by their order."""
    branch = script.statement(test)
    if isinstance(choice := script.parent[test], ast.IfExp):  # of a name, by class alone
        return not isinstance(choice.body, ast.Constant)
    earlier = [other.test for other, wanted in script.conditions(test) if not wanted]
    if not isinstance(branch, ast.If) or any(map(_asks_more, [branch.test, *earlier])):
        return True
    inside = walk(*branch.body)
    # What else changes from one model to the next, such as an index.
    own = stored(walk(*script.loops(test)[:1])) - stored(inside) - names(test.args[0]) - {""}
    return (
        not calls(inside, r"\w*(save|load|state_dict)\w*")
        or any(isinstance(node, (ast.If, ast.IfExp, ast.AugAssign)) or dotted(node) in own for node in inside)
        or bool(calls(inside, "append|pop|next|len|index|id"))
        or any(isinstance(node, ast.Attribute) and "name" in node.attr for node in inside)
    )


def _class_names(script: Script, hook: Node) -> list[Node]:
    """Where the name of a class is all that names a file or a key."""
    if calls(walk(hook), "enumerate|len|zip|index|id") or any(isinstance(node, ast.Compare) for node in walk(hook)):
        return []
    found = [node for node in walk(hook) if isinstance(node, ast.Attribute) and node.attr == "__name__"]
    return [node for node in found if calls(walk(script.statement(node)), r"save\w*|load\w*|from_pretrained")]


def _width_tests(script: Script, hook: Node, twins: list[str]) -> dict[Node, str]:
    """Tests such as `hidden_size == 768`, which lose an encoder of any other width, each with the model it means."""
    found: dict[Node, str] = {}
    for node in walk(hook):
        is_equality = isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Eq)
        pattern = SD3_ENCODERS.get(getattr(node.comparators[0], "value", 0)) if is_equality else None
        if pattern and mentions("hidden_size", script.origins(node.left)):
            found.update((node, model) for model in twins if re.fullmatch(pattern, model))
    return found


def _by_identity(script: Script, replaced: Node, test: Node, model: str) -> Edit:
    """The edit has no text if the script offers no way to unwrap a model."""
    example, given = _example(test), unwrapped(test.args[0])
    accelerator = script.accelerator(test)
    unwrap = dotted(example.func) if called(example) else accelerator and f"{accelerator}.unwrap_model"
    is_operand = not isinstance(script.parent[replaced], (ast.If, ast.IfExp, ast.BoolOp))
    return script.replace(
        replaced, f"{unwrap}({given}) is {unwrap}({model})" if unwrap and given and not is_operand else ""
    )
