import pytest
import torch
import torch.nn.functional as F
import torchvision
from hydra.utils import get_class
from omegaconf import OmegaConf
from torch import nn

from runner.errors import UserError
from runner.models.layers import Dropout
from runner.models.vit import CLASS_TOKEN
from tests.conftest import ROOT

CONF = ROOT / "conf" / "model"
SMALL_MODELS = ["vit_tiny", "resnet18"]


def build_model(name, classes=5, channels=1, image_size=12, **overrides):
    settings = dict(OmegaConf.load(CONF / f"{name}.yaml")) | overrides
    return get_class(settings.pop("_target_"))(classes=classes, channels=channels, image_size=image_size, **settings)


@pytest.mark.parametrize(
    ("name", "count"), [("vit_s16", 22_050_664), ("vit_b16", 86_567_656), ("resnet18", 11_689_512)]
)
def test_imagenet_models_have_the_published_sizes(name, count):
    with torch.device("meta"):
        model = build_model(name, classes=1000, channels=3, image_size=224)
    assert sum(parameter.numel() for parameter in model.parameters()) == count
    assert model.accepts == "image"
    assert [module for module in model.modules() if isinstance(module, nn.Linear)][-1].out_features == 1000


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL_MODELS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_every_parameter_gets_a_gradient(name, dtype):
    weights = torch.promote_types(dtype, torch.float32)
    model = build_model(name, channels=2).to(weights)
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        logits = model(torch.randn(3, 2, 12, 12, dtype=weights))
    assert (logits.shape, logits.dtype) == ((3, 5), dtype)
    F.cross_entropy(logits, torch.arange(3)).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL_MODELS)
def test_compiles_as_one_graph(name):
    model, images = build_model(name).eval(), torch.randn(2, 1, 12, 12)
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(images), model(images))


def test_vit_block_equals_torchs_encoder_layer():
    block = build_model("vit_tiny", width=12, heads=3, mlp_width=20).double().blocks[0]
    for parameter in block.parameters():
        nn.init.normal_(parameter, std=0.5)
    layer = nn.TransformerEncoderLayer(12, 3, 20, 0.0, "gelu", batch_first=True, norm_first=True).double()
    attention = block.attention
    parts = [attention.query, attention.key, attention.value]
    layer.self_attn.in_proj_weight.data = torch.cat([part.weight for part in parts])
    layer.self_attn.in_proj_bias.data = torch.cat([part.bias for part in parts])
    layer.self_attn.out_proj, layer.linear1, layer.linear2 = attention.output, block.up, block.down
    layer.norm1, layer.norm2 = block.attention_norm, block.mlp_norm
    tokens = torch.randn(2, 7, 12, dtype=torch.float64)
    torch.testing.assert_close(block(tokens), layer(tokens))
    torch.testing.assert_close(block(tokens, CLASS_TOKEN), layer(tokens)[:, :1])


@pytest.mark.parametrize(("channels", "size", "patch"), [(1, 12, 3), (3, 10, 5), (2, 4, 1), (3, 6, 6)])
def test_vit_embeds_patches_as_its_convolution_would(channels, size, patch):
    model = build_model("vit_tiny", channels=channels, image_size=size, patch_size=patch).double()
    images, block_inputs = torch.randn(2, channels, size, size, dtype=torch.float64), []
    model.blocks[0].register_forward_pre_hook(lambda _, inputs: block_inputs.append(inputs[0] - model.positions))
    model(images)
    torch.testing.assert_close(block_inputs[0][:, 1:], model.patches(images).flatten(2).mT)


@pytest.mark.parametrize("size", [28, 32, 224])
def test_vit_tiny_splits_any_image_into_sixteen_patches(size):
    assert build_model("vit_tiny", image_size=size).positions.shape[1] == 17


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("vit_s16", {"image_size": 28}, "28.*patch_size=16"),
        ("vit_tiny", {"image_size": 30}, "patch_size=null.*30"),
        ("vit_tiny", {"heads": 5}, "width=96.*heads=5"),
    ],
)
def test_incompatible_shapes_are_reported(name, overrides, message):
    with pytest.raises(UserError, match=message):
        build_model(name, **overrides)


@pytest.mark.parametrize(("size", "small_stem", "side"), [(32, None, 32), (224, None, 56), (32, False, 8)])
def test_resnet_stem_depends_on_the_image_size(size, small_stem, side):
    with torch.device("meta"):
        model = build_model("resnet18", image_size=size, small_stem=small_stem)
        assert model.maxpool(model.conv1(torch.empty(1, 1, size, size))).shape[-1] == side


@pytest.mark.slow
def test_resnet_gradients_match_torchvision():
    torch.manual_seed(0)
    model, reference = (
        build_model("resnet18", channels=3, small_stem=False).eval(),
        torchvision.models.resnet18(num_classes=5),
    )
    reference.eval().load_state_dict(model.state_dict())
    images = torch.randn(2, 3, 40, 40)
    for module in (model, reference):
        module(images).square().sum().backward()
    for parameter, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert parameter.grad.is_contiguous() and (parameter.grad - expected.grad).norm() <= 1e-3 * expected.grad.norm()


@pytest.mark.parametrize("p", [0, 1e-9, 0.1, 0.5, 0.9, 1 - 1e-9])
def test_dropout_drops_each_element_independently_and_keeps_the_mean(p):
    torch.manual_seed(0)
    dropout, x = Dropout(p), torch.ones(20_001, 7, requires_grad=True)
    y = dropout(x)
    dropped = (y == 0).double()
    joint_frequency = dropped.T @ dropped / len(x)  # with 7 columns, each gets all four 16-bit parts of a draw
    torch.testing.assert_close(
        joint_frequency, torch.full_like(joint_frequency, p * p).fill_diagonal_(p), atol=0.015, rtol=0
    )
    assert torch.allclose(y[y != 0], torch.tensor(1 / (1 - p)), rtol=1e-4)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    torch.manual_seed(0)
    assert torch.equal(dropout(x), y) and torch.equal(dropout.eval()(x), x)
