"""On a GPU, the loaders that `Accelerator` prepares transfer their batches themselves."""

import shutil

import pytest
from support.scripts import run_script

pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.cuda,
    pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="There is no GPU."),
]

SCRIPT = """
    import accelerate, torch
    from tfqueues.frameworks.accelerate import Accelerator

    samples = [{"image": torch.full((3, 64, 64), float(n)), "name": str(n)} for n in range(64)]
    for worker_count in 0, 2:
        results = []
        for accelerator in accelerate.Accelerator(), Accelerator():
            torch.manual_seed(0)
            loader = torch.utils.data.DataLoader(samples, 4, True, num_workers=worker_count)
            loader = accelerator.prepare(loader)
            results.append(
                [(b["image"].device, b["image"].double().sum().item(), b["name"]) for b in loader]
            )
        assert results[0] == results[1]
        assert loader.base_dataloader.device == accelerator.device
"""


def test_prepared_loader_yields_same_batches_on_gpu():
    result = run_script(SCRIPT)
    assert result.returncode == 0, result.stderr
