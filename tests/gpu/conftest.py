import pytest
from gpu import stand_ins


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """On the CPU, the CUDA paths are chosen too, and run on stand-ins."""
    if request.param == "cpu":
        stand_ins.install(monkeypatch)
    return request.param
