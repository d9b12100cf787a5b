import pytest

from support.engine import save_model
from support.models import parse_model, random_normal

CLASSIFIER = """g (float[batch,3,8,8] pixel_values) => (float[batch,5] logits) {
    [conv] features = Conv(pixel_values, w)
    [relu] bent = Relu(features)
    [pool] pooled = GlobalAveragePool(bent)
    [flatten] flat = Flatten(pooled)
    [hidden] inner = MatMul(flat, u)
    [head] logits = MatMul(inner, v)
}"""


@pytest.fixture(autouse=True)
def _folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(
        parse_model(CLASSIFIER, w=random_normal(0, 4, 3, 3, 3), u=random_normal(1, 4, 6), v=random_normal(2, 6, 5))
    )
