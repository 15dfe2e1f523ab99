import json
import pickle
from pathlib import Path

from fairipm._core.migrations import FORMAT_VERSION
from tests.saved_models import continued, make_models, outputs

if __name__ == "__main__":
    folder = Path(__file__).with_name(f"format_{FORMAT_VERSION}")
    folder.mkdir()
    models, expected = make_models(), {}
    for name, model in models.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(model, protocol=5))
        expected[name] = outputs(model)
    expected["stream, continued"] = outputs(continued(models["stream"]))
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
