"""`trainer.sync_batchnorm` for networks whose BatchNorm layers contain an activation."""

from typing import override

from pytorch_lightning.plugins import TorchSyncBatchNorm
from torch import nn


class TimmSyncBatchNorm(TorchSyncBatchNorm):
    """Converts with timm's converter, and restores the original layers after the fit.

    torch's converter drops the activation inside timm's `BatchNormAct2d`, and Lightning's `revert`
    replaces every layer with a class that has none either.
    """

    @override
    def apply(self, model: nn.Module) -> nn.Module:
        from timm.layers import convert_sync_batchnorm  # Slow to import.

        self._originals = {
            name: module
            for name, module in model.named_modules(remove_duplicate=False)
            if isinstance(module, nn.modules.batchnorm._BatchNorm)
        }
        return convert_sync_batchnorm(model)

    @override
    def revert(self, model: nn.Module) -> nn.Module:
        for name, original in self._originals.items():
            synchronized = model.get_submodule(name)
            # Assign instead of copying: moving the model to another device replaced its buffers.
            original.load_state_dict(synchronized.state_dict(keep_vars=True), assign=True)
            original.train(synchronized.training)
            model.set_submodule(name, original)
        return model
