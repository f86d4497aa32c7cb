import json

import pytest
from configs import DEMOS
from ruamel.yaml import YAML

from cgtop.core.config.errors import ConfigError
from cgtop.core.config.json_schema import json_schema
from cgtop.core.config.loader import load_config

Validator = pytest.importorskip("jsonschema").Draft202012Validator


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(json.dumps(json_schema(), allow_nan=False))
    Validator.check_schema(schema)
    return Validator(schema)


@pytest.mark.parametrize("path", sorted(DEMOS.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_demo_fits_the_schema(validator, path):
    validator.validate(YAML(typ="safe", pure=True).load(path))


@pytest.mark.parametrize(
    ("change", "valid"),
    [
        ({"loss_scale": False, "device": "cuda:1", "x-base": 1, "steps": None}, True),
        ({"graph": {"unroll": "auto"}, "loss": {"ref": "a.b"}, "step": None}, True),
        ({"data": {"class_path": "a.B", "pad": 8}}, True),
        ({"data": {"class_path": "a.B", "pad": {"multiple": 8, "value": {"x": 1}}}}, True),
        ({"data": {"class_path": "a.B", "pad": {"dim": 1}}}, False),
        ({"data": {"batch_size": 3}}, False),
        ({"optimiser": "a.B"}, False),
        ({"graph": {"unroll": 0}}, False),
        ({"loss_scale": {"backoff": 0}}, False),
        ({"precision": "fp8"}, False),
        ({"device": "tpu"}, False),
        ({"validate": {}}, False),
        ({"model": None}, False),
    ],
)
def test_the_schema_and_the_loader_agree(validator, tmp_path, change, valid):
    document = {"model": "a.B", "data": "a.B", "optimizer": "a.B"} | change
    assert validator.is_valid(document) == valid
    path = tmp_path / "c.yaml"
    path.write_text(json.dumps(document))
    if valid:
        assert load_config(path).model.class_path == "a.B"
    else:
        with pytest.raises(ConfigError):
            load_config(path)
