"""Triton kernels for extraction: a bicubic resize, and a ResNet stem's pooling, bias and ReLU.

The resize takes packed images of different sizes. Its arithmetic is Pillow's: 22-bit weights, and
a horizontal pass that is rounded to 8 bits before the vertical pass.
"""

from functools import cache

import torch
import triton
import triton.language as tl

from fastvehicle.utils.decoder_pool import MAX_DOWNSCALE

_WEIGHT_BITS = tl.constexpr(22)
_MAX_TAPS = tl.constexpr(4 * MAX_DOWNSCALE + 1)
_RESIZE_BLOCK_SIZE = 256


@cache
def _build_filter_table(output_size: int, device: torch.device) -> torch.Tensor:
    """Return int32 (input size - 1, 1 + taps, output index): a first input index, then weights."""
    sizes = torch.arange(1, MAX_DOWNSCALE * output_size + 1, dtype=torch.float64).view(-1, 1, 1)
    scale = (sizes / output_size).to(device)
    sizes = sizes.to(device)
    stretch = scale.clamp(min=1)
    centers = (torch.arange(output_size, dtype=torch.float64, device=device) + 0.5) * scale
    starts = (centers - 2 * stretch + 0.5).floor().clamp(min=0)
    stops = (centers + 2 * stretch + 0.5).floor().minimum(sizes)
    indices = starts + torch.arange(_MAX_TAPS.value, device=device).view(-1, 1)
    distance = ((indices - centers + 0.5) * (1 / stretch)).abs()
    inner = (1.5 * distance - 2.5) * distance * distance + 1
    outer = -0.5 * (((distance - 5) * distance + 8) * distance - 4)
    weights = torch.where(distance < 1, inner, outer) * ((distance < 2) & (indices < stops))
    weights = weights / weights.sum(1, keepdim=True) * 2**_WEIGHT_BITS.value
    return torch.cat([starts, (weights + 0.5 * weights.sign()).trunc()], 1).int()


@triton.jit
def _round_to_byte(total: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(((total >> (_WEIGHT_BITS - 1)) + 1) >> 1, 0), 255)


@triton.jit
def _resize_pixels(
    pixels: tl.tensor,
    layout: tl.tensor,
    row_table: tl.tensor,
    column_table: tl.tensor,
    output: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    image = tl.program_id(1)
    source = pixels + tl.load(layout + 3 * image)
    height = tl.load(layout + 3 * image + 1)
    width = tl.load(layout + 3 * image + 2)
    # Lanes past the end repeat the last pixel.
    index = tl.minimum(tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE), HEIGHT * WIDTH - 1)
    row_filter = row_table + (height - 1) * (1 + _MAX_TAPS) * HEIGHT + index // WIDTH
    column_filter = column_table + (width - 1) * (1 + _MAX_TAPS) * WIDTH + index % WIDTH
    first_row = tl.load(row_filter)
    first_column = tl.load(column_filter)
    zeros = tl.full((BLOCK_SIZE,), 0, tl.int32)
    red, green, blue = zeros, zeros, zeros
    for row_tap in range(4 * tl.maximum(height, HEIGHT) // HEIGHT + 1):
        row = source + tl.minimum(first_row + row_tap, height - 1) * width
        row_red, row_green, row_blue = zeros, zeros, zeros
        for column_tap in range(4 * tl.maximum(width, WIDTH) // WIDTH + 1):
            pixel = tl.load(row + tl.minimum(first_column + column_tap, width - 1))
            column_weight = tl.load(column_filter + (1 + column_tap) * WIDTH)
            row_red += (pixel & 255) * column_weight
            row_green += ((pixel >> 8) & 255) * column_weight
            row_blue += ((pixel >> 16) & 255) * column_weight
        row_weight = tl.load(row_filter + (1 + row_tap) * HEIGHT)
        red += _round_to_byte(row_red) * row_weight
        green += _round_to_byte(row_green) * row_weight
        blue += _round_to_byte(row_blue) * row_weight
    target = output + 3 * (image * HEIGHT * WIDTH + index)
    tl.store(target, _round_to_byte(red).to(tl.uint8))
    tl.store(target + 1, _round_to_byte(green).to(tl.uint8))
    tl.store(target + 2, _round_to_byte(blue).to(tl.uint8))


def resize_images(
    pixels: torch.Tensor, layout: torch.Tensor, shape: tuple[int, int]
) -> torch.Tensor:
    """Resize packed images to `shape`, and return them as (N, H, W, 3) uint8.

    `pixels` is flat int32 RGBX, and `layout` is (N, 3) int32: each image's offset, height and width.
    No side may exceed `MAX_DOWNSCALE` times its side in `shape`.
    """
    height, width = shape
    output = pixels.new_empty((len(layout), height, width, 3), dtype=torch.uint8)
    tables = [_build_filter_table(size, pixels.device) for size in shape]
    grid = (triton.cdiv(height * width, _RESIZE_BLOCK_SIZE), len(layout))
    _resize_pixels[grid](
        pixels,
        layout.contiguous(),
        *tables,
        output,
        height,
        width,
        _RESIZE_BLOCK_SIZE,
        enable_fp_fusion=False,
    )
    return output


_POOLING_BLOCK_SIZE = 32


@triton.jit(do_not_specialize=["pixel_count"])
def _pool_pixels(
    inputs: tl.tensor,
    bias: tl.tensor,
    outputs: tl.tensor,
    pixel_count: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUT_HEIGHT: tl.constexpr,
    OUTPUT_WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    PADDING: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    # Lanes past the end repeat the last pixel, and taps outside the image repeat its edge.
    pixel = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[:, None]
    pixel = tl.minimum(pixel, pixel_count - 1)
    channel = tl.arange(0, CHANNELS)[None, :]
    image = pixel // (OUTPUT_HEIGHT * OUTPUT_WIDTH)
    top = pixel // OUTPUT_WIDTH % OUTPUT_HEIGHT * 2 - PADDING
    left = pixel % OUTPUT_WIDTH * 2 - PADDING
    maximum = tl.full((BLOCK_SIZE, CHANNELS), float("-inf"), tl.float32)
    for tap in tl.static_range(9):
        row = tl.minimum(tl.maximum(top + tap // 3, 0), HEIGHT - 1)
        column = tl.minimum(tl.maximum(left + tap % 3, 0), WIDTH - 1)
        value = tl.load(inputs + ((image * HEIGHT + row) * WIDTH + column) * CHANNELS + channel)
        maximum = tl.maximum(maximum, value.to(tl.float32), tl.PropagateNan.ALL)
    result = maximum + tl.load(bias + channel).to(tl.float32)
    result = tl.maximum(result, 0.0, tl.PropagateNan.ALL)
    tl.store(outputs + pixel * CHANNELS + channel, result.to(outputs.dtype.element_ty))


def pool_with_relu(inputs: torch.Tensor, bias: torch.Tensor, padding: int) -> torch.Tensor:
    """Return `relu(max_pool2d(inputs, 3, 2, padding, ceil_mode=not padding) + bias)`.

    `inputs` is (N, C, H, W) with C a power of two, and `padding` is 0 or 1.
    """
    inputs = inputs.contiguous(memory_format=torch.channels_last)
    count, channels, height, width = inputs.shape
    shape = ((height + padding) // 2, (width + padding) // 2)
    outputs = inputs.new_empty((count, *shape, channels))
    pixel_count = count * shape[0] * shape[1]
    geometry = (height, width, *shape, channels, padding, _POOLING_BLOCK_SIZE)
    _pool_pixels[(triton.cdiv(pixel_count, _POOLING_BLOCK_SIZE),)](
        inputs, bias, outputs, pixel_count, *geometry, enable_fp_fusion=False
    )
    return outputs.permute(0, 3, 1, 2)
