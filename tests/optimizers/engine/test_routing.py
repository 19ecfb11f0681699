"""Routing on third-party models. Each expectation comes from reading the model's source."""

import copy
from fnmatch import fnmatchcase
from itertools import pairwise

import pytest
import timm
import torch
import torchvision
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from optimizers import FOAM, SOAP, Muon, SFAdamW, SFNorMuon, route
from tests.optimizers.helpers import (
    get_matrix_rule_names,
)

pytestmark = pytest.mark.slow

# For each model, all its matrices that get the fallback: heads and tables. ".weight" is omitted.
TORCHVISION = {
    "resnet18": "fc",
    "vgg11": "classifier.6",
    "squeezenet1_1": "classifier.1",
    "googlenet": "aux1.fc2 aux2.fc2 fc",
    "densenet121": "classifier",
    "mobilenet_v3_small": "classifier.3",
    "convnext_tiny": "classifier.2",
    "vit_b_32": "encoder.pos_embedding heads.head",
    "swin_t": "*.relative_position_bias_table head",
    "r3d_18": "fc",
    "fcn_resnet50": "classifier.4",
    "lraspp_mobilenet_v3_large": "classifier.low_classifier classifier.high_classifier",
    "retinanet_resnet50_fpn": "head.classification_head.cls_logits head.regression_head.bbox_reg",
    "maskrcnn_resnet50_fpn": "rpn.head.cls_logits rpn.head.bbox_pred *.box_predictor.* *.mask_fcn_logits",
}
TIMM = [
    ("deit_tiny_distilled_patch16_224", {}, "pos_embed head head_dist"),
    ("efficientnet_b0", {}, "classifier"),  # conv_head is hidden
    ("convnext_atto", {}, "head.fc"),
    ("mixer_s32_224", {}, "head"),
    ("dla34", {}, "fc"),
    ("vit_tiny_patch16_224", {"num_classes": 0}, "pos_embed"),
    ("vgg11", {"num_classes": 0}, ""),
    ("mobilenetv3_small_100", {"features_only": True}, ""),
]
BERT = "*embeddings.word_embeddings *embeddings.position_embeddings *embeddings.token_type_embeddings"
TRANSFORMERS = {
    "GPT2LMHeadModel": "transformer.wte transformer.wpe",
    "LlamaModel": "embed_tokens",
    "LlamaForCausalLM": "model.embed_tokens lm_head",
    "LlamaForSequenceClassification": "model.embed_tokens score",
    "BertModel": BERT,
    "BertForPreTraining": f"{BERT} cls.seq_relationship",
    "BertForQuestionAnswering": f"{BERT} qa_outputs",
    "RobertaForSequenceClassification": f"{BERT} classifier.out_proj",
    "DistilBertForSequenceClassification": "*.word_embeddings *.position_embeddings classifier",
    "T5ForConditionalGeneration": "shared *.relative_attention_bias",
    "MixtralForCausalLM": "model.embed_tokens lm_head",
    "GptOssForCausalLM": "model.embed_tokens lm_head *.experts.*_bias",
    "Llama4ForCausalLM": "model.embed_tokens lm_head",
    "MambaForCausalLM": "backbone.embeddings *.A_log",
    "WhisperForConditionalGeneration": "*.embed_positions *.embed_tokens",
    "Wav2Vec2ForCTC": "lm_head",
    "ViTForImageClassification": "*.position_embeddings classifier",
    "SegformerForSemanticSegmentation": "decode_head.classifier",
}


def assert_fallback(model, patterns):
    matrices = {name for name, p in model.named_parameters() if p.squeeze().ndim > 1}
    matches = [
        {name for name in matrices if fnmatchcase(name.removesuffix(".weight"), glob)} for glob in patterns.split()
    ]
    assert all(matches) and matrices - get_matrix_rule_names(SFNorMuon(model)) == set().union(*matches)


def build_meta_model(name, **config_values):
    model_class = getattr(transformers, name)
    with torch.device("meta"):
        return model_class(model_class.config_class(**config_values))


@pytest.mark.parametrize("name", TORCHVISION)
def test_torchvision(name):
    options = {"weights_backbone": None} if "resnet50" in name or "lraspp" in name else {}
    with torch.device("meta"):
        model = torchvision.models.get_model(name, **options, **{"init_weights": False} if name == "googlenet" else {})
    assert_fallback(model, TORCHVISION[name])


@pytest.mark.parametrize(("name", "options", "expected"), TIMM)
def test_timm(name, options, expected):
    with torch.device("meta"):
        model = timm.create_model(name, **options)
    assert_fallback(model, expected)


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers(name):
    assert_fallback(build_meta_model(name), TRANSFORMERS[name])


def test_a_model_of_one_block_has_no_head():
    assert_fallback(build_meta_model("LlamaModel", num_hidden_layers=1), "embed_tokens")


@pytest.mark.parametrize("name", ["MixtralForCausalLM", "GptOssForCausalLM", "Llama4ForCausalLM", "GraniteMoeModel"])
@pytest.mark.parametrize("inner_width", [32, 64, 96])  # which makes one stack square, the other, or neither
def test_experts_rows_are_their_outputs(name, inner_width):
    sizes = {"hidden_size": 64, "intermediate_size": inner_width, "num_local_experts": 4, "num_attention_heads": 8}
    routing = SFNorMuon(build_meta_model(name, num_hidden_layers=2, **sizes)).routing()
    actual = {(name.split(".")[-1], *route[2:]) for name, route in routing.items() if ".experts." in name and route[2]}
    stored_inputs_first = name.startswith(("GptOss", "Llama4"))
    expected = {("gate_up_proj", (4, 2 * inner_width, 64)), ("down_proj", (4, 64, inner_width))}
    assert actual == {(*item, stored_inputs_first) for item in expected}


def test_the_printed_routing():
    model = build_meta_model("GPT2Model", n_layer=1)
    lines = [" ".join(line.split()) for line in str(FOAM(model, split={"*.c_attn": 3}).routing()).splitlines()]
    assert "h.0.attn.c_attn.weight FOAM 768×2304 as 3 of 768×768, transposed" in lines
    assert {"h.0.mlp.c_fc.weight FOAM 768×3072 as 1 of 3072×768, transposed", "wte.weight AdamW 50257×768"} < set(lines)


class Container(nn.Module):
    def __init__(self, **layers):
        super().__init__()
        for name, layer in layers.items():
            setattr(self, name, nn.Linear(*layer) if isinstance(layer, tuple) else layer)


class MultiHeadAttention(Container):
    pass


def build_tower(*widths):
    return nn.Sequential(*(nn.Linear(*pair) for pair in pairwise(widths)))


def test_a_custom_head_on_a_pretrained_class():
    class CustomBert(transformers.BertPreTrainedModel):
        def __init__(self, body):
            super().__init__(body.config)
            self.bert, self.fc = body, nn.Linear(768, 5)

    assert_fallback(CustomBert(build_meta_model("BertModel", num_hidden_layers=1)), f"{BERT} fc")


def test_bare_parameters_of_three_dimensions():
    shapes = {"weight": (64, 32, 3), "w1": (4, 64, 16), "b1": (4, 64)}
    kernel, *experts = ({name: nn.Parameter(torch.zeros(shape))} for name, shape in shapes.items())
    model = Container(filter=Container(**kernel), experts=Container(**experts[0], **experts[1]))
    model.experts.d_model, model.experts.hidden_size = 16, 64
    assert [route.matrices for route in SFNorMuon(model).routing().values()] == [(1, 64, 96), (4, 64, 16), None]


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ({"body": (8, 8), "lm_head": (8, 32), "value_head": (8, 2)}, "lm_head value_head"),
        ({"body": (8, 8), "lm_head": (8, 32), "value": (8, 2)}, "lm_head value"),
        ({"classifier": (8, 3), "encoder": (5, 8)}, "classifier"),
        ({"fc1": (5, 8), "fc2": (8, 8), "pi": (8, 3), "v": (8, 2)}, "pi v"),
        ({"inp": (10, 32), "hid": (32, 32), "aux": (32, 3), "out": (32, 10)}, "aux out"),
        ({"fc": (3, 8), "mu": (8, 3), "log_std": (8, 3)}, "mu log_std"),
        ({"fc": (5, 8), "value": build_tower(8, 6, 2), "advantage": build_tower(8, 6, 3)}, "value.1 advantage.1"),
        (
            {"net": nn.Sequential(Container(linear=(2, 8)), Container(linear=(8, 8)), Container(linear=(8, 3)))},
            "net.2.linear",
        ),
        ({"mix": MultiHeadAttention(heads=nn.ModuleList([Container(key=(8, 4), value=(8, 4))])), "out": (8, 3)}, "out"),
        ({"qkv": (8, 24), "proj": (8, 8)}, "proj"),
        ({"encoder": (8, 3), "decoder": (3, 8)}, "decoder"),
        ({"layers": nn.ModuleList(nn.Linear(8, 8) for _ in range(3))}, "layers.2"),
        ({"down": nn.Conv2d(3, 8, 3), "up": nn.ConvTranspose2d(8, 8, 2), "out": nn.Conv2d(8, 2, 1)}, "out"),
        ({"encoder": nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, batch_first=True), 2)}, ""),
    ],
)
def test_heads_by_name_and_position(layers, expected):
    assert_fallback(Container(**layers), expected)


def test_a_wrapped_models_head_getters_are_used():
    wrapped = Container(pretrained=build_meta_model("LlamaForCausalLM", num_hidden_layers=2), v=(4096, 2))
    assert_fallback(wrapped, "*.embed_tokens *.lm_head v")


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch cannot script a model")
def test_a_scripted_model():
    model = nn.Sequential(nn.Embedding(9, 4), nn.ConvTranspose1d(4, 6, 2), nn.LayerNorm((6, 5)), nn.Linear(5, 2))
    assert SFNorMuon(torch.jit.script(model)).routing() == SFNorMuon(model).routing()
    assert get_matrix_rule_names(SFNorMuon(model)) == {"1.weight"}


def test_a_module_that_keeps_only_its_class_name_as_scripted_ones_do():
    table = Container(weight=nn.Parameter(torch.zeros(9, 4)))
    table.original_name = "Embedding"
    assert_fallback(Container(first=table, hidden=(4, 4), last=(4, 2)), "first last")


def test_routed_groups_work_with_any_optimizer():
    model = Container(embedding=nn.Embedding(9, 4), hidden=(4, 4), head=(4, 9))
    groups = route(model)
    assert [(group["matrix"], group["param_names"]) for group in groups] == [
        (True, ["hidden.weight"]),
        (False, ["embedding.weight", "head.weight"]),
        (False, ["hidden.bias", "head.bias"]),
    ]
    assert torch.optim.AdamW(groups).param_groups[0]["params"] == [model.hidden.weight]
    assert SFNorMuon(route(model)).routing() == SFNorMuon(model).routing()


# However a tensor is stored, each of its matrices gets the update that a Linear would.


def measure_convolution_rows(weight, groups):
    """Measured from impulse responses: row o holds the weights that reach output channel o."""
    inputs, outputs = weight.shape[:2]
    impulses = torch.eye(inputs, dtype=weight.dtype).view(inputs, inputs, 1, 1)
    responses = nn.functional.conv_transpose2d(impulses, weight, groups=groups).transpose(0, 1)  # (out, in, *kernel)
    rows = [responses[o].unflatten(0, (groups, -1))[o // outputs] for o in range(outputs * groups)]
    return [torch.stack(rows).flatten(1)]


def build_expert_module(flag):
    module = Container(weight=nn.Parameter(torch.empty(3, 4, 6)))
    module.is_transposed = flag
    return module


LAYOUT_CASES = {
    "experts": (lambda: build_expert_module(False), {}, list),
    "experts, inputs first": (lambda: build_expert_module(True), {}, lambda w: list(w.mT)),
    "experts, by name": (lambda: build_expert_module(None), {"transposed": ["layer.*"]}, lambda w: list(w.mT)),
    "experts, split": (
        lambda: build_expert_module(True),
        {"split": {"layer": 2}},
        lambda w: list(w.mT.reshape(6, 3, 4)),
    ),
    "Conv1D": (lambda: transformers.Conv1D(6, 4), {}, lambda w: [w.T]),
    "square Conv1D": (lambda: transformers.Conv1D(4, 4), {}, lambda w: [w.T]),
    "fused Conv1D": (lambda: transformers.Conv1D(12, 4), {"split": {"layer": 3}}, lambda w: w.T.chunk(3)),
    "fused Linear": (lambda: nn.Linear(4, 12), {"split": {"*.weight": 3}}, lambda w: w.chunk(3)),
    "ConvTranspose": (lambda: nn.ConvTranspose2d(4, 6, 2), {}, lambda w: measure_convolution_rows(w, 1)),
    "grouped ConvTranspose": (
        lambda: nn.ConvTranspose2d(4, 6, 2, groups=2),
        {},
        lambda w: measure_convolution_rows(w, 2),
    ),
    "Conv1d": (lambda: nn.Conv1d(40, 6, 33), {}, lambda w: [w.flatten(1)]),
}
OPTIMIZERS = {
    "SFNorMuon": SFNorMuon,
    "Muon": Muon,
    "FOAM": lambda params, **options: FOAM(params, check_every=2, block_size=700, eps=1e-2, max_eps=1, **options),
}


@pytest.mark.parametrize("build_optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.parametrize(("layer", "options", "matrices"), LAYOUT_CASES.values(), ids=LAYOUT_CASES)
def test_each_matrix_gets_a_linears_update(build_optimizer, layer, options, matrices):
    torch.manual_seed(0)
    model = Container(layer=layer(), head=(5, 2)).double()
    weight = model.layer.weight
    nn.init.normal_(weight)
    linears = [nn.Parameter(matrix.detach().clone().contiguous()) for matrix in matrices(weight)]
    optimizers = build_optimizer(model, **options, fallback=["!layer.weight"]), build_optimizer(linears)
    for _ in range(5):
        weight.grad = torch.randn_like(weight)
        for linear, gradient in zip(linears, matrices(weight.grad), strict=True):
            linear.grad = gradient.contiguous()
        for optimizer in optimizers:
            optimizer.step()
    for optimizer in optimizers:
        optimizer.eval()
    torch.testing.assert_close(list(matrices(weight)), linears, rtol=0, atol=1e-10)


@given(st.integers(2, 4), st.integers(2, 7), st.integers(2, 7), st.booleans(), st.integers(2, 8))
def test_a_stack_in_blocks_survives_a_save(count, rows, columns, transposed, block_size):
    def build_optimizer(p):
        return SOAP([{"params": [p], "stacked": True, "transposed": transposed}], check_every=2, block_size=block_size)

    def run_step(p, optimizer, seed):
        p.grad = torch.randn(p.shape, generator=torch.Generator().manual_seed(seed))
        optimizer.step()

    first = build_optimizer(p := nn.Parameter(torch.ones(count, rows, columns)))
    for seed in range(3):
        run_step(p, first, seed)
    second = build_optimizer(other_param := copy.deepcopy(p))
    second.load_state_dict(first.state_dict())
    run_step(p, first, 3), run_step(other_param, second, 3)
    assert torch.equal(p, other_param) and (p != 1).all()


def test_with_no_module_a_large_three_dimensional_tensor_is_ambiguous():
    p, kernel = nn.Parameter(torch.zeros(4, 1, 40, 33)), nn.Parameter(torch.zeros(4, 40, 32))
    with pytest.raises(ValueError, match=r'experts, of shape \(4, 1, 40, 33\).*"stacked"'):
        SFNorMuon([("experts", p)])
    groups = [{"params": [p], "stacked": True}], [{"params": [p], "stacked": False}], [kernel]
    assert [Muon(item).routing()["param0"].matrices for item in groups] == [(4, 40, 33), (1, 4, 1320), (1, 4, 1280)]
    assert SFAdamW([p]).routing()["param0"].matrices is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": {"hidden": 3}}, r"hidden\.weight has 4 rows"),
        ({"split": {"hidden": 0}}, "split must be"),
        ({"split": {"hiden": 2}}, "split names 'hiden'"),
        ({"transposed": ["hiden"]}, "transposed names 'hiden'"),
    ],
)
def test_invalid_corrections_raise(options, message):
    with pytest.raises(ValueError, match=message):
        SFNorMuon(Container(hidden=(4, 4), head=(4, 2)), **options)
