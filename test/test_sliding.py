"""Convolution, pooling and resizing of images, clips and volumes, against each item alone."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import assert_same_training, check_gradients, each_alone, leaf

import torch_ragged as nested
from torch_ragged import ops


def check(function, items, *parameters, tolerance=1e-8, reference=None):
    """Directly and under per_item. An example that torch refuses is skipped."""
    try:
        expected = each_alone(reference or function, items)
    except (RuntimeError, ValueError):
        assume(False)
    assume(all(x.numel() for x in expected))  # a transposed convolution that leaves nothing, which only a GPU takes
    batch = nested.as_nested_tensor(items, jagged_dim=tuple(range(2, items[0].dim() + 1)))
    for call in (function, nested.per_item(function, loop=False)):
        assert_same_training(call(batch).unbind(), expected, [*items, *parameters], tolerance)


@st.composite
def planes(draw, channels=4):
    """The rank, and a function from a device to the items."""
    rank = draw(st.sampled_from([1, 2, 2, 3]))
    sides = st.sampled_from([[1, 4, 7, 16, 61, 150], [2, 5, 8, 9, 21], [3, 5, 8]][rank - 1])
    shapes = draw(st.lists(st.tuples(*[sides] * rank), min_size=1, max_size=4))
    return rank, lambda device: [leaf(channels, *shape, device=device) for shape in shapes]


@settings(max_examples=120)
@given(data=st.data(), groups=st.sampled_from([1, 1, 2, 4]), transposed=st.booleans(), biased=st.booleans())
def test_convolution(device, data, groups, transposed, biased):
    rank, items = data.draw(planes())

    def numbers(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * rank))

    shape = (4, 8 // groups) if transposed else (8, 4 // groups)
    weight, bias = leaf(*shape, *numbers(1, 3), device=device), leaf(8, device=device)
    options = {"stride": numbers(1, 3), "padding": numbers(0, 2), "dilation": numbers(1, 2), "groups": groups}
    if transposed:
        options["output_padding"] = [min(n, step - 1) for n, step in zip(numbers(0, 1), options["stride"], strict=True)]
    function = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
    check(lambda x: function(x, weight, bias if biased else None, **options), items(device), weight, bias)


@settings(max_examples=120)
@given(data=st.data(), kind=st.sampled_from(["max", "avg", "indices", "lp"]), ceil=st.booleans(), counts=st.booleans())
def test_pooling(device, data, kind, ceil, counts):
    rank, items = data.draw(planes())

    def numbers(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * rank))

    size, stride, padding, dilation = numbers(1, 3), numbers(1, 3), numbers(0, 1), numbers(1, 2)
    maximum, mean, norm = (getattr(F, f"{name}_pool{rank}d") for name in ("max", "avg", "lp"))
    function = {
        "max": lambda x: maximum(x, size, stride, padding, dilation, ceil),
        "indices": lambda x: maximum(x, size, stride, padding, 1, ceil, True)[1],
        "avg": lambda x: mean(x, size, stride, padding, ceil, counts),
        "lp": lambda x: norm(x, 2, size if rank > 1 else size[0], stride),
    }[kind]
    items = items(device)
    # torch's own gradient is out of bounds for a dilated window that holds nothing but padding.
    assume(kind != "max" or all(d == 1 or p == 0 for d, p in zip(dilation, padding, strict=True)))
    check(function, items)


@settings(max_examples=120)
@given(data=st.data(), mode=st.sampled_from(["nearest", "nearest-exact", "linear", "cubic", "area"]))
def test_interpolation(real_device, data, mode):
    rank, items = data.draw(planes())
    mode = {"linear": ["linear", "bilinear", "trilinear"][rank - 1], "cubic": "bicubic"}.get(mode, mode)
    assume(mode != "bicubic" or rank == 2)
    sizes = st.fixed_dictionaries({"size": st.tuples(*[st.integers(1, 12)] * rank)})
    options = data.draw(sizes | st.fixed_dictionaries({"scale_factor": st.sampled_from([0.5, 0.7, 2, 1.6])}))
    if "linear" in mode or mode == "bicubic":
        options |= {"align_corners": data.draw(st.booleans()), "antialias": rank == 2 and data.draw(st.booleans())}

    def resize(x):
        return F.interpolate(x, mode=mode, **options)

    # On a GPU, torch's gradient of the nearest modes may go to another place than its forward pass has read.
    reference = (lambda x: resize(x.cpu()).to(x.device)) if "nearest" in mode else None
    try:
        check(resize, items(real_device), tolerance=1e-6, reference=reference)
    except RuntimeError as error:
        assert "torch's own kernel" in str(error)
        assume(False)


OF_IMAGES = {
    "same padding": lambda x: F.conv2d(x, torch.ones(2, 4, 2, 3).to(x), padding="same"),
    "unfold": lambda x: F.unfold(x, (2, 3), (2, 1), 1, 2),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "pixel_unshuffle": lambda x: F.pixel_unshuffle(x, 2),
    "adaptive average": lambda x: F.adaptive_avg_pool2d(x, (3, 2)),
    "adaptive average of one side": lambda x: F.adaptive_avg_pool2d(x, (None, 2)),
    "adaptive maximum": lambda x: F.adaptive_max_pool2d(x, 3),
    "group norm": lambda x: F.group_norm(x, 2, torch.arange(4).to(x), torch.ones(4).to(x)),
    "instance norm": lambda x: F.instance_norm(x),
    "local response": lambda x: F.local_response_norm(x, 3),
    "channel_shuffle": lambda x: F.channel_shuffle(x, 2),
    "flips and a crop": lambda x: x.flip(2, 3)[:, :, 1:-1, :3],
    "rot90": lambda x: x.rot90(1, (2, 3)),
    "to another's size": lambda x: x + F.interpolate(F.max_pool2d(x, 2), x.shape[2:], mode="bilinear"),
    **{mode: lambda x, mode=mode: F.pad(x, (1, 2, 3, 0), mode) for mode in ("reflect", "replicate", "circular")},
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", OF_IMAGES)
def test_functions_of_images(real_device, name):
    items = [leaf(4, *shape, device=real_device) for shape in [(6, 8), (4, 4), (10, 6)]]
    function, batch = OF_IMAGES[name], nested.as_nested_tensor(items)
    for call in (function, nested.per_item(function, loop=False)):
        assert_same_training(call(batch).unbind(), each_alone(function, items), items)


@pytest.mark.compiles
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("name", OF_IMAGES)
def test_functions_of_images_compile(name):
    function = OF_IMAGES[name]
    compiled = torch.compile(nested.per_item(function), fullgraph=True, backend="aot_eager")
    for shapes in [(6, 8), (4, 4), (10, 6)], [(8, 12), (6, 4)]:
        items = [leaf(4, *shape) for shape in shapes]
        assert_same_training(compiled(nested.as_nested_tensor(items)).unbind(), each_alone(function, items), items)


@pytest.mark.parametrize("transposed", [False, True])
def test_convolution_has_second_derivatives(device, transposed):
    sizes = torch.tensor([[3, 2], [1, 4]]), torch.tensor([[4, 3], [2, 5]])
    first, second = sizes[::-1] if transposed else sizes
    values, weight = leaf(int(first.prod(1).sum()), 2, device=device), leaf(2, 2, 2, 2, device=device)
    options = None, [1, 1], [1, 1], [1, 1], 1, transposed
    check_gradients(lambda x, w: ops.convolve(x, first, second, w, *options), values, weight)


def test_a_nan_stays_in_its_item(device):
    items = [torch.rand(2, 5, 5, device=device) for _ in range(3)]
    items[1].fill_(torch.nan)
    batch = nested.nested_tensor(items, jagged_dim=(2, 3))
    result = F.max_pool2d(F.conv2d(batch, torch.ones(2, 2, 3, 3, device=device), padding=1), 3, 1, 1)
    assert [bool(item.isnan().any()) for item in result.unbind()] == [False, True, False]
