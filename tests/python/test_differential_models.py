"""Whatever model torch resumes exactly, we do."""

import bitsandbytes as bnb
import peft
import pytest
import timm
import torch
import torchao.quantization as ao
import transformers
from oracle import Job, compare
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune
from torch.optim.swa_utils import AveragedModel


def job(model, forward=lambda model: model(torch.randn(6, 64))):
    """Trains what can be trained, and shows the outputs."""
    state = {"model": model}
    if trained := [it for it in model.parameters() if it.requires_grad]:
        state["optim"] = torch.optim.AdamW(trained, lr=0.01)

    def step(_):
        output = forward(model)
        if trained:
            model.zero_grad()
            output.float().square().mean().backward()
            state["optim"].step()
        return [output]

    return Job(state, step)


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))


def changed(change):
    def make():
        change((model := mlp())[0])
        return model

    return make


def by_torchao(config):
    def make():
        ao.quantize_(model := mlp().requires_grad_(False), config())
        return model

    return make


def observed():
    model = nn.Sequential(quantization.QuantStub(), *mlp(), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig()
    return quantization.prepare_qat(model)


def converted():
    (model := observed())(torch.randn(9, 64))
    return quantization.convert(model.eval())


def four_bit(**settings):
    return lambda: nn.Sequential(bnb.nn.Linear4bit(64, 64, **settings).to("cpu"), mlp())


LAYERS = {
    "batch norm": lambda: nn.Sequential(mlp(), nn.BatchNorm1d(64, momentum=None)),
    "lazy": lambda: nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d()),
    "recurrent": lambda: nn.Sequential(nn.GRUCell(64, 8), nn.Linear(8, 2)),
    "transformer": lambda: nn.TransformerEncoderLayer(64, 2, 16),
    "averaged": lambda: AveragedModel(mlp()),
    "weight norm": changed(parametrizations.weight_norm),
    "spectral norm": changed(parametrizations.spectral_norm),
    "orthogonal": changed(parametrizations.orthogonal),
    "old weight norm": changed(nn.utils.weight_norm),
    "old spectral norm": changed(nn.utils.spectral_norm),
    "pruned": changed(lambda it: prune.random_unstructured(it, "weight", 0.5)),
    "quantization-aware": observed,
    "quantized statically": converted,
    "quantized dynamically": lambda: quantization.quantize_dynamic(mlp()),
    "torchao int8": by_torchao(ao.Int8WeightOnlyConfig),
    "torchao int8 with activations": by_torchao(ao.Int8DynamicActivationInt8WeightConfig),
    "torchao float8": by_torchao(ao.Float8WeightOnlyConfig),
    "torchao intx": by_torchao(ao.IntxWeightOnlyConfig),
    "bitsandbytes nf4": four_bit(quant_type="nf4", compress_statistics=False),
    "bitsandbytes fp4, nested": four_bit(quant_type="fp4", compress_statistics=True),
    "bitsandbytes int8": lambda: nn.Sequential(
        bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False).to("cpu"), mlp()
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_quantized_and_parametrized_layers(name):
    assert compare(lambda: job(LAYERS[name]())) == "exact"


def test_a_quantized_lstm_is_refused_at_the_save():
    """Its packed weights are objects of TorchScript's."""

    def make():
        model = quantization.quantize_dynamic(nn.Sequential(nn.LSTM(64, 4)))
        return job(model, lambda it: it(torch.randn(6, 1, 64))[0])

    assert compare(make) == "refused"


TINY = {
    **{"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0},
}
LANGUAGE_MODELS = {
    "gpt2": {},
    "llama": {"tie_word_embeddings": True},
    "bert": {"is_decoder": True},
    "gpt_neox": {},
    "mixtral": {"num_local_experts": 3},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "mamba": {"state_size": 4},
}


def language_model(kind):
    config = transformers.AutoConfig.for_model(kind, **TINY | LANGUAGE_MODELS[kind])
    return transformers.AutoModelForCausalLM.from_config(config)


def logits(model):
    return model(input_ids=torch.randint(50, (2, 7))).logits


@pytest.mark.parametrize("kind", LANGUAGE_MODELS)
def test_language_models_of_transformers(kind):
    assert compare(lambda: job(language_model(kind), logits), 2, 2) == "exact"


def test_an_encoder_decoder_and_a_speech_model_of_transformers():
    def t5():
        config = transformers.T5Config(vocab_size=50, d_model=8, d_kv=4, d_ff=8, num_layers=1)
        tokens = torch.arange(6).reshape(2, 3)
        model = transformers.T5ForConditionalGeneration(config)
        return job(model, lambda it: it(tokens, decoder_input_ids=tokens).logits)

    def wav2vec2():
        convolutions = {"conv_dim": [8], "conv_stride": [5], "conv_kernel": [9]}
        config = transformers.Wav2Vec2Config(**TINY, **convolutions)
        return job(transformers.Wav2Vec2Model(config), lambda it: it(torch.randn(2, 200))[0])

    assert [compare(it, 2, 2) for it in (t5, wav2vec2)] == ["exact"] * 2


@pytest.mark.parametrize(
    "name", ["test_resnet", "test_vit", "test_efficientnet", "test_convnext", "test_nfnet"]
)
def test_models_of_timm(name):
    def make():
        model = timm.create_model(name, num_classes=3).to(memory_format=torch.channels_last)
        return job(model, lambda it: it(torch.randn(2, 3, 160, 160)))

    assert compare(make, 2, 2) == "exact"


ON = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj"]}
ADAPTERS = {
    "lora": lambda: peft.LoraConfig(r=2, modules_to_save=["norm"], **ON),
    "dora": lambda: peft.LoraConfig(r=2, use_dora=True, **ON),
    "ia3": lambda: peft.IA3Config(feedforward_modules=[], **ON),
    "vera": lambda: peft.VeraConfig(r=2, **ON),
    "adalora": lambda: peft.AdaLoraConfig(init_r=4, target_r=2, total_step=9, **ON),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_adapters_of_peft(name):
    def make():
        return job(peft.get_peft_model(language_model("llama"), ADAPTERS[name]()), logits)

    assert compare(make, 2, 2) == "exact"


def test_qlora():
    def make():
        base = four_bit(quant_type="nf4")()
        base.is_loaded_in_4bit = True
        return job(peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["1.0", "0"])))

    assert compare(make) == "exact"
