"""Other projects' SASRecs as rows of data: the maths of each, and where it keeps each tensor."""

from typing import Any, NamedTuple

# Our key to the source's, whose tensors are stacked if there are several. "{}" is a block's number.
Keys = dict[str, tuple[str, ...]]


class Source(NamedTuple):
    form: dict[str, Any]  # the fields of `SASRecConfig` that no tensor shows
    keys: Keys
    unwrap: str  # Python that turns the project's own checkpoint into a file that we can read safely
    transposed: bool = False  # linear layers are stored as [in, out]


def _layer(ours: str, *theirs: str, parts: tuple[str, str] = (".weight", ".bias")) -> Keys:
    return {
        f"{ours}.{own}": tuple(name + part for name in theirs)
        for own, part in zip(("weight", "bias"), parts, strict=True)
    }


_STACKED = (".in_proj_weight", ".in_proj_bias")
_PMIXER: Keys = {
    "items.weight": ("item_emb.weight",),
    "positions.weight": ("pos_emb.weight",),
    **_layer("blocks.{}.attention_norm", "attention_layernorms.{}"),
    **_layer("blocks.{}.qkv", "attention_layers.{}", parts=_STACKED),
    **_layer("blocks.{}.out", "attention_layers.{}.out_proj"),
    **_layer("blocks.{}.ffn_norm", "forward_layernorms.{}"),
    **_layer("blocks.{}.up", "forward_layers.{}.conv1"),
    **_layer("blocks.{}.down", "forward_layers.{}.conv2"),
    **_layer("final_norm", "last_layernorm"),
}
_PMIXER_UNWRAP = """\
model = torch.load(FILE, map_location="cpu", weights_only=False)
torch.save(model.state_dict(), "weights.pt")"""

_ATTENTION, _FEED = "trm_encoder.layer.{}.multi_head_attention", "trm_encoder.layer.{}.feed_forward"
_RECBOLE: Keys = {
    "items.weight": ("item_embedding.weight",),
    "positions.weight": ("position_embedding.weight",),
    **_layer("embedding_norm", "LayerNorm"),
    **_layer("blocks.{}.attention_norm", f"{_ATTENTION}.LayerNorm"),
    **_layer("blocks.{}.qkv", f"{_ATTENTION}.query", f"{_ATTENTION}.key", f"{_ATTENTION}.value"),
    **_layer("blocks.{}.out", f"{_ATTENTION}.dense"),
    **_layer("blocks.{}.ffn_norm", f"{_FEED}.LayerNorm"),
    **_layer("blocks.{}.up", f"{_FEED}.dense_1"),
    **_layer("blocks.{}.down", f"{_FEED}.dense_2"),
}
_RECBOLE_UNWRAP = """\
saved = torch.load(FILE, map_location="cpu", weights_only=False)
torch.save(saved["state_dict"], "weights.pt")
dataset = recbole.data.create_dataset(saved["config"])  # the ids are in the data, not in the checkpoint
pathlib.Path("ids.json").write_text(json.dumps(dataset.field2id_token[dataset.iid_field][1:].tolist()))"""

_BLOCK = "transformer_layers.transformer_blocks.{}"
_RECTOOLS: Keys = {
    "items.weight": ("item_model.item_net_blocks.0.ids_emb.weight",),
    "positions.weight": ("pos_encoding_layer.pos_emb.weight",),
    **_layer("blocks.{}.attention_norm", f"{_BLOCK}.q_layer_norm"),
    **_layer("blocks.{}.qkv", f"{_BLOCK}.multi_head_attn", parts=_STACKED),
    **_layer("blocks.{}.out", f"{_BLOCK}.multi_head_attn.out_proj"),
    **_layer("blocks.{}.ffn_norm", f"{_BLOCK}.ff_layer_norm"),
    **_layer("blocks.{}.up", f"{_BLOCK}.feed_forward.ff_linear_1"),
    **_layer("blocks.{}.down", f"{_BLOCK}.feed_forward.ff_linear_2"),
    **_layer("final_norm", "transformer_layers.last_layernorm"),
}
_RECTOOLS_UNWRAP = """\
saved = torch.load(FILE, map_location="cpu", weights_only=False)
torch.save(saved["state_dict"], "weights.pt")
ids = [str(item) for item in saved["hyper_parameters"]["item_external_ids"][1:]]
pathlib.Path("ids.json").write_text(json.dumps(ids))"""

_SCOPE, _NORM, _DENSE = "SASRec/num_blocks_{}", ("/Variable_1", "/Variable"), ("/kernel", "/bias")
_PAPER: Keys = {
    "items.weight": ("SASRec/input_embeddings/lookup_table",),
    "positions.weight": ("SASRec/dec_pos/lookup_table",),
    **_layer("blocks.{}.attention_norm", f"{_SCOPE}/ln", parts=_NORM),
    **_layer("blocks.{}.qkv", *(f"{_SCOPE}/self_attention/dense{n}" for n in ("", "_1", "_2")), parts=_DENSE),
    **_layer("blocks.{}.ffn_norm", f"{_SCOPE}/ln_1", parts=_NORM),
    **_layer("blocks.{}.up", f"{_SCOPE}/multihead_attention/conv1d", parts=_DENSE),
    **_layer("blocks.{}.down", f"{_SCOPE}/multihead_attention/conv1d_1", parts=_DENSE),
    **_layer("final_norm", "SASRec/ln", parts=_NORM),
}
_PAPER_UNWRAP = """\
# in the training script, while its session is open
numpy.savez("weights.npz", **{v.op.name: sess.run(v) for v in tf.trainable_variables()})"""

_RECBOLE_FORM = {
    "wiring": "post",
    "activation": "gelu",
    "scale_embedding": False,
    "position_order": "start",
    "embedding_norm": True,
    "final_norm": False,
    "eps": 1e-12,
    "dropout_sites": "epaf",
}
_RECTOOLS_FORM = {"scale_embedding": False, "position_order": "reversed", "eps": 1e-5, "final_eps": 1e-8}

SOURCES = {
    "pmixer-2020": Source({"padding": "zeroed"}, _PMIXER, _PMIXER_UNWRAP),
    "pmixer-2024": Source({"padding": "constant"}, _PMIXER, _PMIXER_UNWRAP),
    "pmixer-2025-post": Source({"padding": "constant", "wiring": "post"}, _PMIXER, _PMIXER_UNWRAP),
    "pmixer-2025-pre": Source({"padding": "constant", "wiring": "pre"}, _PMIXER, _PMIXER_UNWRAP),
    "recbole": Source(_RECBOLE_FORM, _RECBOLE, _RECBOLE_UNWRAP),
    "rectools": Source({**_RECTOOLS_FORM, "padding": "zeroed"}, _RECTOOLS, _RECTOOLS_UNWRAP),
    "rectools-masked": Source(_RECTOOLS_FORM, _RECTOOLS, _RECTOOLS_UNWRAP),
    "paper": Source({"output_projection": False}, _PAPER, _PAPER_UNWRAP, transposed=True),
}
