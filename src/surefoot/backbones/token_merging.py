"""Token merging (ToMe), which speeds up a vision transformer by averaging similar tokens.

Bolya et al. (2023), "Token Merging: Your ViT But Faster". A token's *size* is the number of image
patches that it represents.
"""

from typing import Any, override

import torch
from torch import Tensor, nn
from torch.nn import functional


def can_merge_tokens(model: Any) -> bool:
    """Return whether a model is timm's standard vision transformer with class-token pooling.

    Args:
        model: Any timm model.
    """
    from timm.models.vision_transformer import VisionTransformer

    return type(model) is VisionTransformer and model.global_pool == "token"


class MergingBlocks(nn.Sequential):
    """Replaces a transformer's `blocks`, and merges tokens before each block in the second half.

    Args:
        blocks: The original blocks, which are not copied.
        merge_fraction: The fraction of the patch tokens that is removed before each such block.
        prefix_count: The number of leading tokens, such as the class token, that are never merged.
    """

    def __init__(self, blocks: nn.Sequential, merge_fraction: float, prefix_count: int) -> None:
        super().__init__(*blocks)
        self.merge_fraction = merge_fraction
        self.prefix_count = prefix_count

    @override
    def forward(self, x: Tensor) -> Tensor:
        prefix_count = self.prefix_count
        sizes = torch.ones_like(x[..., :1])  # [N, tokens, 1]
        for depth, block in enumerate(self):
            if depth < len(self) // 2:
                x = block(x)
                continue
            merge_count = int(self.merge_fraction * (x.shape[1] - prefix_count))
            patches, patch_sizes = merge_tokens(
                x[:, prefix_count:], sizes[:, prefix_count:], merge_count
            )
            x = torch.cat([x[:, :prefix_count], patches], 1)
            sizes = torch.cat([sizes[:, :prefix_count], patch_sizes], 1)
            # Proportional attention: adding log(size) to the logits weights each key by its size.
            x = block(x, attn_mask=sizes.log().mT[:, None])
        return x


def merge_tokens(tokens: Tensor, sizes: Tensor, merge_count: int) -> tuple[Tensor, Tensor]:
    """Merge tokens by bipartite soft matching.

    Each token at an even index is matched to the token at an odd index with the highest cosine
    similarity. The best `merge_count` matches are merged into their size-weighted means.

    Args:
        tokens: `[N, T, C]`: T tokens with C channels for each of N images.
        sizes: The number of patches that each token represents, `[N, T, 1]`.
        merge_count: The number of tokens to remove.

    Returns:
        The tokens `[N, T - merge_count, C]` and their sizes `[N, T - merge_count, 1]`. After a
        merge, the remaining even tokens precede the odd ones.
    """
    if not merge_count:
        return tokens, sizes
    normalized = functional.normalize(tokens, dim=2)
    similarities = normalized[:, ::2] @ normalized[:, 1::2].mT  # [N, even tokens, odd tokens]
    best_similarities, best_matches = similarities.max(2)
    ranking = best_similarities.argsort(dim=1, descending=True, stable=True)
    merged_indices = ranking[:, :merge_count]
    unmerged_indices = ranking[:, merge_count:].sort(1).values

    # With the size as an extra channel, one scatter sums the weighted tokens and their sizes.
    weighted = torch.cat([tokens * sizes, sizes], 2)  # [N, T, C + 1]
    batch_indices = torch.arange(len(tokens))[:, None]
    sources = weighted[:, ::2]
    destinations = weighted[:, 1::2]
    destination_indices = best_matches.gather(1, merged_indices)  # [N, merge_count]
    scatter_indices = destination_indices[..., None].expand(-1, -1, weighted.shape[2])

    unmerged = sources[batch_indices, unmerged_indices]
    merged = destinations.scatter_add(1, scatter_indices, sources[batch_indices, merged_indices])
    sums = torch.cat([unmerged, merged], 1)
    new_sizes = sums[..., -1:]
    return sums[..., :-1] / new_sizes, new_sizes
