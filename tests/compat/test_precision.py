import pytest
import torch
from torch import backends

from fastvehicle.backends.precision import disable_tf32

OPERATORS = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
USER_SETTINGS = {
    "defaults": lambda: None,
    "older switch": lambda: torch.set_float32_matmul_precision("high"),
    "newer switch": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "mixed switches": lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
}


@pytest.fixture(params=USER_SETTINGS, autouse=True)
def apply_user_setting(request):
    USER_SETTINGS[request.param]()
    yield
    torch.set_float32_matmul_precision("highest")
    backends.cudnn.allow_tf32 = True


def test_true_float32_turns_off_both_generations_of_switches():
    with disable_tf32():
        assert not backends.cudnn.allow_tf32 and not backends.cuda.matmul.allow_tf32
        assert {operator.fp32_precision for operator in OPERATORS} == {"ieee"}


def test_a_layer_can_use_cudnn_flags_inside_true_float32():
    with disable_tf32(), backends.cudnn.flags(enabled=False):
        assert not backends.cudnn.enabled


def test_true_float32_restores_the_users_setting():
    expected = [operator.fp32_precision for operator in OPERATORS]
    with disable_tf32():
        pass
    assert [operator.fp32_precision for operator in OPERATORS] == expected
