"""A new pickle names only what is public, and what it stores stays as its format says."""

import copy
import io
import pickle

import pytest
import torch
import transformers

import any_models
import attnhead_ext as ah
import models
import stored
import tiny_models
from attnhead_ext.compat import _stored
from attnhead_ext.distributed import TensorParallelShard

# A change here takes a new FORMAT, and a reader for this one.
FORMAT_3 = {
    "HeadStats": "argmax entropy key_mass max_logit target_mass",
    "HeadTable": "_measured chance kinds note title",
    "Heads": "_state",
    "LowRank": "left note right",
    "Recording": "_across _activations _depths _doubt _has_drafts _layers _patterns "
    "_spans _summarised _targets _totals _tracks _wanted",
    "Scores": "_tables duplicate_token entropy first_token induction previous_token recipe",
    "attachment": "_backends example handles has_run_example is_detached "
    "may_run_inner_model model models sites token_use tracker",
    "backend layer": "built heads is_full_width kind kinds_by_depth kv_of_head shares_queries",
    "cache": "_beside _pieces _sources _state_moved_at _tabulate layers pictures position_shifts "
    "recalls",
    "channels": "factors scales_by_head shifts",
    "cache layer": "channels dtype is_initialized is_scattered keep_first kv_of_head padding plan "
    "reaches record_past seen sent_windows shortest table",
    "cache plan": "heads in_int8 is_sliding keep_first rotary_share whole window",
    "gather": "runs",
    "interceptor": "_before _hook calls_flex layers module",
    "kept": "indices runs",
    "kept table": "layers numbers",
    "latent layer": "_are_gaps_hidden device is_initialized keys places span values",
    "layer": "built heads is_full_width kind kinds_by_depth shares_queries",
    "other method": "interceptor name",
    "page table": "kv_heads lengths pool rows",
    "pages": "k k_scales positions v v_scales",
    "pool": "pages",
    "restorer": "view",
    "scatter": "runs",
    "site": "layer module path",
    "sparse mask": "_bits _cells _left_out shape",
    "stats with key_max": "key_max",
    "step": "activations added_keys keys patterns queries stats",
    "token span": "doubt first real",
    "token use": "dim inputs positions vocabulary",
    "totals": "largest queries total",
    "track": "_has_lost_keys _last_key _older _steps has_reordered_rows",
    "transformers models": "_configs layers outermost parts unproved",
}


def everything():
    found = [stored.modules(), stored.recorded(), stored.with_caches(), ah.attention, ah.load]
    for kind in ("own", "phi3"):
        model, heads = stored.narrowed(kind)
        heads.prune("0.1")
        found += [model, heads, heads.scan()]
    found += [stored.attached(kind, is_pruned=True) for kind in stored.PRUNED]
    found += [
        ah.attach(any_models.case("transformer").model),
        ah.attach(any_models.WithAMethod(8, 2)),
    ]
    found += [ah.attach(models.small("llama")).compress(any_models.tokens(), 1)]
    latent = ah.attach(tiny_models.tiny("deepseek_v3"))
    found += [latent, latent.compress(tiny_models.tokens(0, 60), 0.5).copy()]
    q = torch.randn(1, 2, 5, 4)
    found += [ah.head_stats(q, q), ah.head_stats(q, q, stats=["key_max"])]
    found += [ah.sparse_mask(lambda b, h, i, j: j <= i, 5, 5), ah.flash_attn.flash_attn_func]
    found += [ah.distributed.ring_attention, ah.hf.register, ah.LowRank(q, q.mT)]
    (shard := ah.MultiheadAttention(8, 2)).__class__ = TensorParallelShard
    return [*found, shard]


@pytest.fixture(scope="module")
def things():
    return everything()


def test_every_name_of_ours_is_public(things):
    names = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            names.add((module, name))
            return super().find_class(module, name)

    Noting(io.BytesIO(pickle.dumps(things))).load()
    public = {
        (x.__name__, name) for x in (ah, ah.flash_attn, ah.distributed, ah.hf) for name in x.__all__
    }
    ours = {x for x in names if x[0].startswith("attnhead_ext")}
    assert {("attnhead_ext", "unpickle"), ("attnhead_ext", "Heads")} <= ours <= public


def test_the_stored_attributes_are_those_of_the_format(things):
    fields = {}

    class Noting(pickle.Pickler):
        def reducer_override(self, x):
            is_ours = type(x).__module__.startswith("attnhead_ext") and not isinstance(x, type)
            if is_ours and not isinstance(x, torch.nn.Module):
                maker, given, *state = x.__reduce_ex__(4)
                kind = given[0] if maker is ah.unpickle else type(x).__name__
                state = vars(x) if isinstance(x, torch.Tensor) else (state or [None])[0]
                fields.setdefault(kind, set()).update(state or getattr(x, "_fields", ()))
            return NotImplemented

    Noting(io.BytesIO()).dump(things)
    assert _stored.FORMAT == 3
    del fields["Example"]  # which is stored as None
    fields["cache"] -= vars(transformers.Cache(layers=[])).keys() - {"layers"}
    fields["cache layer"] -= {"keys", "values"}
    assert {kind: " ".join(sorted(x)) for kind, x in fields.items() if x} == FORMAT_3


@pytest.mark.parametrize("kind", _stored.KINDS)
def test_every_kind_is_where_the_table_says(kind):
    found = _stored.definition_of(kind)
    assert isinstance(found, _stored.stored_function) or "__reduce_ex__" in vars(found)


def test_a_later_format_is_refused():
    with pytest.raises(ValueError, match="format 4, and this attnhead_ext reads only up to 3"):
        ah.unpickle("layer", 4)


def test_a_recording_is_stored_without_its_model_and_outlasts_pruning():
    heads = ah.attach(model := models.small("llama"))
    with heads.record(stats=["entropy"]) as recording:
        model(any_models.tokens())
    expected = recording.stats("0.4").entropy
    heads.prune("0.1")
    assert b"Llama" not in pickle.dumps(recording)
    assert torch.equal(copy.deepcopy(recording).stats("0.4").entropy, expected)
