"""`attach`, `load`, and the object through which a model's heads are reached."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from attnhead_ext import caches, circuits, probing, pruning, viewer
from attnhead_ext.capture import Attachment, Inputs, Names, Padding, is_users, names_of
from attnhead_ext.circuits import Metric
from attnhead_ext.nn import LowRank
from attnhead_ext.probing import Ablation, HeadTable, Positions, Recording, Scores, Session
from attnhead_ext.pruning import Folder

_ATTRIBUTE = "_attnhead_heads"


def attach(model: nn.Module, example: Inputs | None = None) -> "Heads":
    """Switches a model to our kernels, and returns its heads.

    Args:
        example: an input, as a tensor or as a tuple or dict of the model's arguments. The model
            runs once on it, to show where it attends. transformers models and attention modules are
            found without one.
    """
    if not isinstance(model, nn.Module) or isinstance(
        model, nn.DataParallel | torch.jit.ScriptModule
    ):
        raise TypeError(
            f"model is a {type(model).__name__}, and must be a module that runs its own Python code"
        )
    if isinstance(model, nn.parallel.DistributedDataParallel):  # which only calls the model inside
        model = model.module
    heads: Heads | None = vars(model).get(_ATTRIBUTE)
    if heads is None or heads._attached.model is not model:  # as in a shallow copy
        heads = Heads(Attachment(model))
    if heads._attached.attach(example):
        pruning.follow_loading(heads._attached)
    pruning.StatingLoad.put_on(model)
    vars(model)[_ATTRIBUTE] = heads
    return heads


def load(folder: Folder, **options: Any) -> Any:
    """A transformers model, pruned or not: attached, in its class and dtype, and in eval mode.

    Args:
        folder: as `Heads.save`, `save_pretrained` or a Trainer wrote it, or a name on the hub.
        options: those of `from_pretrained`, such as `dtype`.
    """
    model = pruning.load(folder, options)
    attach(model)
    return model


class Heads:
    """Made by `attach`. A head's name is "layer.head", and stays when others are pruned."""

    def __init__(self, attached: Attachment) -> None:
        self._state: Attachment | None = attached

    @property
    def names(self) -> list[str]:
        """Those of all the heads that are left."""
        return names_of(self._attached.layers)

    @property
    def layers(self) -> list[str | None]:
        """The path of each layer's attention module. None for a block that has no attention."""
        return [site.path if site.layer.built else None for site in self._attached.numbered_sites]

    @property
    def kinds(self) -> list[str | None]:
        """Each layer's: "encoder", "decoder" or "cross". None until an example or run shows it."""
        return [layer.kind for layer in self._attached.layers]

    @contextmanager
    def record(
        self,
        patterns: Names = (),
        *,
        stats: Iterable[str] | None = None,
        targets: Tensor | None = None,
        activations: Names = (),
        spans: Mapping[str, Positions] | None = None,
    ) -> Iterator[Recording]:
        """Records every head's statistics, and these heads' patterns, while the model runs.

        Args:
            stats: as in `head_stats`.
            targets: [tokens] or [batch, tokens]: a key's position for each token, or -1.
            activations: the heads whose q, k, v and output are recorded too.
            spans: positions by name. `recording.mass` gives each token's weight on their keys.
        """
        recording = Recording(self._attached, patterns, stats, targets, activations, spans)
        with Session(self._attached, recording._hook, hears=is_users):
            yield recording

    def scan(
        self,
        *,
        sequences: int = 8,
        length: int | None = None,
        seed: int = 0,
        start_token: int | None = None,
    ) -> Scores:
        """induction, previous_token, duplicate_token, first_token and entropy, for every head.

        The input is the start token and `length` random tokens, twice. The defaults are the model's
        own start token, and 50 tokens or as many as fit.
        """
        return probing.scan(self._attached, sequences, length, seed, start_token)

    def view(
        self,
        text: str | None,
        processor: Any,
        *,
        target: str | None = None,
        image: Any = None,
        generate: int = 0,
    ) -> viewer.Page:
        """A page with every head on this text. A notebook shows it, and `save(file)` writes it.

        Args:
            text: None only for a model that reads nothing but an image.
            processor: the tokenizer, or with an image the model's processor.
            target: an encoder-decoder's second text, or an encoder's second sentence.
            image: a PIL image.
            generate: how many tokens the model is to write after the text.
        """
        reader = viewer.documents.Reader(self._attached, processor, image, generate)
        document = reader.document(text, target)
        scores = None if reader.tokenizer is None else self.scan()
        return viewer.page_to_send(self._attached, document, reader.tokenizer, scores)

    def ablate(
        self,
        names: Names,
        mode: str = "zero",
        *,
        source: Inputs | None = None,
        site: str = "out",
        positions: Positions | None = None,
    ) -> AbstractContextManager[None]:
        """Replaces these heads' outputs, or another site of theirs, inside a `with` block.

        Args:
            mode: "zero"; "mean" for their mean over the tokens of `source`; or "patch" for their
                values on `source`, token by token.
            source: an input for the model, as a tensor, a tuple or a dict.
            site: "q", "k", "v", "pattern" or "out".
            positions: a list or a slice of indices among each example's real tokens, a boolean
                [batch, tokens], "prompt" or "generated". They are of keys for "k" and "v". The
                default is all.
        """
        return Ablation(self._attached, names, mode, source, site, positions).applied()

    def edit(
        self,
        names: Names,
        fn: probing.HeadFunction,
        *,
        site: str = "out",
        positions: Positions | None = None,
    ) -> AbstractContextManager[None]:
        """Puts a function of these heads' outputs, or of another site, in its place in a block.

        Args:
            fn: `fn(x, name)` gets one head's [batch, tokens, dim], or for "pattern" its [batch,
                queries, keys], and returns the same shape. Gradients flow to what it captures.
            site: as in `ablate`. So are `positions`, at which the result is used.
        """
        return probing.edit(self._attached, names, fn, site, positions)

    def reweight(
        self,
        names: Names,
        factor: float | Tensor,
        *,
        keys: Positions,
        queries: Positions | None = None,
    ) -> AbstractContextManager[None]:
        """Multiplies these heads' weights from `queries` to `keys`, and normalises each row again.

        Args:
            factor: 0 knocks that link out, and a large one steers a head to those keys. A tensor
                has one number, or one for each name, and may require a gradient.
            keys: as `positions` in `ablate`, and so are `queries`, whose default is all.
        """
        return probing.reweight(self._attached, names, factor, keys, queries)

    def padding(self, padding: Padding) -> AbstractContextManager[None]:
        """Says which tokens are padding, for the runs inside a `with` block.

        Only a model whose attention is not told needs this, or one whose mask leaves it open.

        Args:
            padding: a boolean [batch, tokens] that is True for padding, or False for none. Where
                layers differ, a dict of those for "encoder" and "decoder". Or a function that
                takes the model's arguments and returns any of these.
        """
        return self._attached.stating(padding)

    def effects(
        self,
        inputs: Inputs,
        source: Inputs,
        metric: Metric,
        *,
        site: str = "out",
        positions: Positions | None = None,
        method: str = "exact",
        into: circuits.Into | None = None,
        steps: int | None = None,
    ) -> HeadTable:
        """For each head, the metric's mean change on `inputs` when its site is that on `source`.

        Args:
            metric: `metric(outputs, inputs)` gives one number for each example.
            site: as in `ablate`, and so are `positions`.
            method: "exact"; "gradient" for the first-order estimate; or "integrated", which
                averages the gradient over `steps` points between the two. The default is 8.
            into: `(names, site)` or "logits": only the paths to those through no other head.
        """
        return circuits.effects(
            self._attached, inputs, source, metric, site, positions, method, into, steps
        )

    def edges(
        self,
        inputs: Inputs,
        source: Inputs,
        metric: Metric,
        *,
        method: str = "gradient",
        steps: int | None = None,
    ) -> Any:
        """A DataFrame of `sender`, `receiver`, `site` and `effect`, with the largest first.

        Each is the estimated effect of the sender's output on `source`, when only that site of the
        receiver reads it, through no MLP. `method` is "gradient" or "integrated".
        """
        return circuits.edges(self._attached, inputs, source, metric, method, steps)

    def plot_edges(self, edges: Any, count: int = 20, *, ax: Any = None) -> Any:
        """Draws the strongest of these `edges` as a graph, and returns the matplotlib axes."""
        return probing.plot_edges(edges, count, ax)

    def logit_attribution(
        self,
        inputs: Inputs,
        tokens: circuits.Tokens,
        against: circuits.Tokens | None = None,
    ) -> HeadTable:
        """The mean of what each head adds directly to the logit of `tokens`, less `against`'s.

        Those have an id for each example, and the logits are at its last real token.
        """
        return circuits.logit_attribution(self._attached, inputs, tokens, against)

    def random(self, count: int, *, exclude: Names = (), seed: int = 0) -> list[str]:
        """The names of random heads, as a control for `ablate` or `prune`."""
        return probing.random_names(self._attached, count, exclude, seed)

    def importance(
        self,
        batches: Inputs | Iterable[Inputs],
        *,
        loss: probing.Loss | None = None,
        normalize: bool = False,
    ) -> HeadTable:
        """The mean over examples of |d loss / d gate|, where a gate multiplies a head's output.

        Args:
            batches: a tensor or a dict, or several inputs for the model: `[(src, tgt)]` is one.
                They need `labels`, except for a model that predicts the next token.
            loss: `loss(outputs, inputs)` gives each example's. The default is cross-entropy.
            normalize: scales each layer's scores to a Euclidean norm of 1.
        """
        return probing.importance(self._attached, batches, loss, normalize)

    def weakest(self, table: Tensor, share: float, *, even: bool = False) -> list[str]:
        """The names of this share of the heads, rounded down: those with the lowest values.

        Args:
            even: takes as many from each layer, and leaves groups of one size.
        """
        return pruning.weakest(self._attached, table, share, even)

    def prune(self, names: Names) -> None:
        """Removes these heads' weights. The parameters are new, so make any optimizer again."""
        pruning.prune(self._attached, names)

    def save(self, folder: Folder, *, tokenizer: Any = None, portable: bool = False) -> None:
        """Writes a transformers model, for `load`, into a new or an empty folder.

        Args:
            portable: as a plain checkpoint, which loads without attnhead_ext. If its configuration
                cannot describe fewer heads, the removed ones are zeros, with a warning.
        """
        pruning.save(self._attached, folder, tokenizer, portable)

    def cache(
        self,
        *,
        whole: Names | None = None,
        window: int = caches.WINDOW,
        keep_first: int = caches.KEEP_FIRST,
        dtype: torch.dtype | None = None,
    ) -> Any:
        """An empty cache for `model.generate`, with `nbytes`, `kept` and `copy()`.

        Args:
            whole: the heads whose KV heads keep every token. The default is all.
            window: how many of the latest tokens the others keep, the query's own among them.
            keep_first: how many first tokens they keep too.
            dtype: torch.int8 rounds K and V, with a scale for each token.
        """
        return caches.cache(self._attached, whole, window, keep_first, dtype)

    def compress(
        self, context: Inputs, keep: float | None = None, *, dtype: torch.dtype | None = None
    ) -> Any:
        """Runs the model on `context`, and returns a cache with only what its heads need most.

        Give `generate` the context and what follows it. Later tokens are all kept. The cache's
        `recall` says how much of the context it still recalls.

        Args:
            context: token ids, [batch, tokens], or a dict with those and an attention_mask.
            keep: the share of all (KV head, token) pairs, chosen across heads and layers. The
                default is the smallest that is measured to be as good as the full cache.
            dtype: as in `cache`.
        """
        return caches.compress(self._attached, context, keep, dtype)

    def qk_circuit(self, name: str, *, processed: bool = True) -> LowRank:
        """W_Q W_K^T, [d_model, d_model]. `processed` folds norms in and centres the weights."""
        return circuits.circuit(self._attached, name, "qk", processed)

    def ov_circuit(self, name: str, *, processed: bool = True) -> LowRank:
        """W_V W_O, [d_model, d_model]."""
        return circuits.circuit(self._attached, name, "ov", processed)

    def composition(self, name: str, kind: str = "k", *, processed: bool = True) -> HeadTable:
        """How much this head's "q", "k" or "v" reads of what each earlier head writes."""
        return circuits.composition(self._attached, name, kind, processed)

    def copying(self, *, processed: bool = True) -> HeadTable:
        """From -1 to 1: how far a head raises the logit of the token that it attends to."""
        return circuits.copying(self._attached, processed)

    def detach(self) -> None:
        """Gives the model its earlier attention back. Pruning stays."""
        if self._state is not None:
            self._attached.detach()
            pruning.StatingLoad.take_off(self._state.model)
            del vars(self._state.model)[_ATTRIBUTE]
            self._state = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if hasattr(self._state, "models"):  # which format 1 has not
            self._attached.follow_generation()
            pruning.StatingLoad.put_on(self._attached.model)

    def __repr__(self) -> str:
        if self._state is None:
            return "Heads(detached)"
        layers = len(self._attached.sites)
        return f"Heads({len(self.names)} in {layers} layers of {self._state.family})"

    @property
    def _attached(self) -> Attachment:
        if self._state is None:
            raise RuntimeError("the model was detached: call attach again")
        if self._state.finish_opening():
            pruning.follow_loading(self._state)
        return self._state
