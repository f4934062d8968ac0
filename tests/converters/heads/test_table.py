import subprocess
import sys

from converters.heads.classification import Classification
from converters.heads.raw import Head
from converters.heads.table import DETECTORS, head_of
from converters.predictor.outputs import DETECTION_OUTPUTS
from converters.settings.cleanup import Detection
from tests.targets.graphs import graph


def test_the_settings_take_their_choices_from_the_table_without_numpy():
    assert Detection.model_json_schema()["properties"]["head"]["enum"] == list(DETECTORS)
    code = "import sys, converters.settings.cleanup; sys.exit('numpy' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", code]) == 0


def test_each_task_recognises_its_own_outputs():
    def task(shape):
        model = graph(f"(float[{shape}] x) => (float[{shape}] y) {{ y = Relu(x) }}")
        return type(head_of(["y"], values=model.graph.outputs))

    assert (task("1,10"), task("1,3,8,8")) == (Classification, Head)
    assert head_of(DETECTION_OUTPUTS).selects and not head_of(DETECTION_OUTPUTS[:3]).selects
