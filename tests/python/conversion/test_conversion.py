"""convert and summary."""

import copy
import io
import pickle
import warnings

import pytest
import torch
from torch import nn

import ottava
from ottava.fused import Projections
from reference import assert_identical, error


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Described(nn.Linear):
    def describe(self):
        return f"{self.in_features} in"


def network():
    inner = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    return nn.ModuleDict({"body": inner, "head": nn.Linear(16, 4)})


def recipes(model):
    return {layer.name: layer.recipe for layer in ottava.summary(model).layers}


def test_a_root_layer_is_converted_in_place():
    layer = nn.Linear(4, 4)
    assert ottava.convert(layer, "rowwise") is layer
    assert type(layer) is ottava.Linear
    assert "recipe=rowwise" in repr(layer)


def test_identity_hooks_and_an_earlier_optimizer_survive(recipe, device):
    shared, tied = nn.Linear(16, 16), nn.Linear(16, 16)
    tied.weight = shared.weight
    model = nn.Sequential(shared, nn.Tanh(), shared, nn.Tanh(), tied).to(device)
    calls = []
    shared.register_forward_hook(lambda *_: calls.append(1))
    parameters = list(map(id, model.parameters()))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    ottava.convert(ottava.convert(model, "hif8"), recipe)

    assert list(map(id, model.parameters())) == parameters
    assert set(recipes(model).values()) == {recipe}
    x, losses = torch.randn(32, 16, device=device), []
    for _ in range(30):
        losses.append((model(x) - x).square().mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.5 * losses[0]
    assert len(calls) == 60


def test_exclude_and_filter():
    model = ottava.convert(network(), "rowwise", exclude=["body"])
    assert recipes(model) == {"body.0": None, "body.1": None, "head": "rowwise"}
    ottava.convert(model, "mxfp8", filter=lambda _, name: name == "body.1")
    assert recipes(model) == {"body.0": None, "body.1": "mxfp8", "head": "rowwise"}
    ottava.convert(model, "hif8", exclude="*.1")
    assert recipes(model) == {"body.0": "hif8", "body.1": None, "head": "hif8"}
    assert type(model["body"][1]) is nn.Linear
    assert "excluded" in str(ottava.summary(model))


def test_a_call_without_a_recipe_keeps_each_layers_own():
    model = ottava.convert(network(), "delayed", exclude=["head"])
    model["body"][1].recipe = "rowwise"
    model["body"][0].scale_state.fill_(3)
    ottava.convert(model, weights="cached")
    default = str(ottava.Linear(1, 1).recipe)
    assert recipes(model) == {"body.0": "delayed", "body.1": "rowwise", "head": default}
    assert {layer.weights for layer in ottava.summary(model).layers} == {"cached"}
    assert model["body"][0].scale_state.eq(3).all()


def test_finding_no_layer_warns():
    with pytest.warns(UserWarning, match="no layer to convert in this Conv2d"):
        ottava.convert(nn.Conv2d(1, 1, 1))
    with pytest.warns(UserWarning, match="has a torch.float64 weight: 3"):
        ottava.convert(network().double())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ottava.convert(ottava.convert(ottava.convert(network())), exclude=["*"])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("padded", [False, True])
def test_torchs_encoder_evaluates_the_model_that_it_trains(padded, device):
    block = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True, device=device)
    plain = nn.TransformerEncoder(block, 2)
    model = ottava.convert(copy.deepcopy(plain), "rowwise")
    x = torch.randn(3, 8, 32, device=device)
    mask = torch.arange(8, device=device).expand(3, 8) >= 6 if padded else None

    def run(module):
        return module(x, src_key_padding_mask=mask)[:, :6]

    trained = run(model)
    with torch.no_grad():
        exact = run(plain.eval())
        assert error(run(model.eval()), trained) < 0.1 * error(exact, trained)
        assert_identical(run(ottava.convert(model, exclude=["*"])), exact)


def test_small_layers_are_marked_and_can_be_left_out():
    with torch.device("meta"):
        layers = {"square": nn.Linear(2048, 2048), "thin": nn.Linear(4096, 256)}
        model = nn.ModuleDict(layers | {"shared": Projections(4096, [4096, 256])})
    described = ottava.summary(ottava.convert(model))
    assert [layer.name for layer in described.layers if layer.too_small] == ["thin"]
    assert "even on FP8 tensor cores: 1 of those" in str(described)

    described = ottava.summary(ottava.convert(model, exclude_small=True))
    assert type(model["thin"]) is nn.Linear
    assert [layer.note for layer in described.layers if not layer.recipe] == [
        "too small to gain speed"
    ]
    assert "exclude_small" not in str(described)
    with pytest.raises(TypeError, match="exclude_small must be True or False"):
        ottava.convert(model, exclude_small="no")


def small_names(model):
    return [layer.name for layer in ottava.summary(model).layers if layer.too_small]


@pytest.mark.parametrize("apart", ["excluded", "wrapped", "hooked"])
def test_layers_that_share_no_cast_are_judged_alone(apart):
    model = Projections(4096, [4096, 512, 512], device="meta")
    assert not small_names(model)
    if apart == "wrapped":
        model.layers[0] = nn.Sequential(model.layers[0])
    elif apart == "hooked":
        model.layers[0].register_forward_hook(lambda *_: None)
    exclude = ["layers.0"] if apart == "excluded" else []
    assert small_names(ottava.convert(model, exclude=exclude)) == ["layers.1", "layers.2"]
    ottava.convert(model, exclude=exclude, exclude_small=True)
    assert [type(layer) for layer in model.layers[1:]] == [nn.Linear] * 2
    assert small_names(model) == ["layers.1", "layers.2"]


def test_a_lazy_layer_is_not_called_small():
    assert not small_names(nn.LazyLinear(4096))


def test_a_layer_is_excluded_under_any_of_its_names():
    layer = nn.Linear(4, 4)
    with pytest.warns(UserWarning, match="excluded: 1"):
        ottava.convert(nn.ModuleDict({"first": layer, "second": layer}), exclude=["second"])
    assert type(layer) is nn.Linear


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"exclude": ["head", "tail*"]}, r"'tail\*' matches no module"),
        ({"exclude": ["1"]}, r"did you mean '\*\.1'"),
        ({"exclude": [nn.Linear]}, "globs"),
        ({"recipe": "fp7"}, "unknown recipe"),
        ({"recipe": 8}, "recipe must be"),
        ({"weights": "light"}, "weights must be"),
        ({"filter": "head"}, "filter must be"),
        ({"filter": lambda _, name: name != "head" or int(name)}, "invalid literal"),
    ],
)
def test_bad_arguments_change_nothing(arguments, message):
    model = network()
    with pytest.raises((TypeError, ValueError), match=message):
        ottava.convert(model, **arguments)
    assert not any(isinstance(module, ottava.Linear) for module in model.modules())


def test_layers_with_another_meaning_keep_it():
    model = nn.ModuleDict(
        {
            "own": Doubled(16, 16),
            "attention": nn.MultiheadAttention(16, 2),
            "normed": nn.utils.parametrizations.weight_norm(nn.Linear(16, 16)),
            "lazy": nn.LazyLinear(16),
            "wide": nn.Linear(16, 16).double(),
        }
    )
    x = torch.randn(5, 16)

    def outputs():
        return model["own"](x), model["attention"](x, x, x), model["normed"](x)

    before = outputs()
    with pytest.warns(UserWarning, match="no layer"):
        ottava.convert(model)
    assert_identical(outputs(), before)
    layers = ottava.summary(model).layers
    assert [layer.recipe for layer in layers] == [None] * 5
    reasons = ["own forward", "never calls", "parametrised", "lazy", "float64"]
    assert all(reason in layer.note for reason, layer in zip(reasons, layers, strict=True))


@pytest.mark.parametrize("kind", [nn.Linear, Described])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_and_moves(recipe, kind, clone, device):
    layer = ottava.convert(kind(16, 8), recipe)
    x = torch.randn(5, 16)
    twin = clone(layer)
    assert isinstance(twin, kind)
    assert isinstance(twin, ottava.Linear)
    assert_identical(twin(x), layer(x))
    assert 0.01 < error(twin(x), x @ layer.weight.t() + layer.bias) < 0.08
    assert error(twin.to(device, torch.bfloat16)(x.to(device, torch.bfloat16)), layer(x)) < 0.08


def test_checkpoints_pass_between_plain_and_converted_models(recipe):
    plain, converted = network(), ottava.convert(network(), recipe)
    converted.load_state_dict(plain.state_dict())
    file = io.BytesIO()
    torch.save(converted.state_dict(), file)
    file.seek(0)
    saved = torch.load(file, weights_only=True)
    added = saved.keys() - plain.state_dict().keys()
    assert len(added) == (3 if recipe == "delayed" else 0)
    fresh = network()
    fresh.load_state_dict({key: saved[key] for key in saved.keys() - added})
    assert_identical(fresh.state_dict(), plain.state_dict())
