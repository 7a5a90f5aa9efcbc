import pytest
import torch

pytest.importorskip("gymnasium")
pytest.importorskip("tyro")

from integrations.cleanrl.recurrent_dqn import Args, main


@pytest.fixture(autouse=True)
def _restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.slow
def test_the_agent_recalls_from_windows_what_it_cannot_from_single_steps():
    assert main(Args()) > 0.95
    assert main(Args(length=1, overlap=0)) < 0.4
