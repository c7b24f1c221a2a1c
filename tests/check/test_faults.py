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
    "graph_break": [],
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_faulty_script_gets_its_finding(check, device, kind):
    report = check(SCRIPTS / f"{kind}.py", mixed_precision="fp16", compile=kind == "graph_break")
    (finding,) = report.findings
    assert (finding.kind, finding.tensors, report.exit_code) == (kind, AT_FAULT[kind], 1)
    assert finding.code.endswith("# at fault")
    assert finding.code in (SCRIPTS / f"{kind}.py").read_text().splitlines()[finding.line - 1]
