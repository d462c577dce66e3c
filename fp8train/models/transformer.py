"""A decoder-only transformer: its blueprint, the model, and its predictions."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Int

from fp8train.config.model import ModelConfig
from fp8train.kernels.lowering import Lowering
from fp8train.models.block import Block, Kind
from fp8train.models.ends import Ends, Tokens
from fp8train.models.experts import rebalanced
from fp8train.models.loss import Loss, PerToken, TokenLoss
from fp8train.models.mixer import STREAM, LayerBuilder
from fp8train.models.packed import PLAIN, Places, scored_share, unpack
from fp8train.models.routing import Load, Routes, imbalance
from fp8train.models.skeleton import Blueprint, Skeleton
from fp8train.models.stack import QuantizedKernels, Stack
from fp8train.models.stored import STACK, Arrays, Part, Read
from fp8train.models.template import Template
from fp8train.parallel.context import in_parts
from fp8train.parallel.layout import constrain
from fp8train.parallel.manual import shard_shape
from fp8train.precision.backend import Backend
from fp8train.precision.experts.exchange import Stream
from fp8train.precision.recipe import Recipe
from fp8train.precision.recipes.wide import Wide
from fp8train.precision.scales import linears
from fp8train.precision.sites import RecipeMap, recipe_map


@dataclass(frozen=True)
class Tuning:
    """Says which weights train, by changing each module once it is built. By default all do."""

    def ends(self, config: ModelConfig, recipe: Recipe, backend: Backend, key: Array) -> Ends:
        """Build the modules around the layers."""
        return Ends(config, recipe, backend, key)

    def convert(self, block: Block, layer: LayerBuilder, recipes: RecipeMap) -> None:
        """Change a new layer in place. `recipes` has all layers', since they share arrays."""

    def whole_tables(self, read: Read, dtype: str) -> Read:
        """Return a `Read` whose embedding and head are those of plain `Ends`."""
        return read

    def merged(self, model: ModelConfig, read: Read) -> Read:
        """Return a `Read` of the plain model that computes the same."""
        return read


@dataclass(frozen=True)
class TransformerBlueprint(Blueprint):
    """A transformer whose projections follow `recipe`.

    If `packed`, its rows hold several documents and padding, marked as `data.flags` says.
    """

    config: ModelConfig
    recipe: Recipe
    tuning: Tuning = field(default_factory=Tuning)
    packed: bool = False

    def templates(self, backend: Backend) -> tuple[Template, Stack]:
        config = self.config

        @functools.cache
        def template(*kind: Any) -> Template:
            return Template(functools.partial(self._block, backend, *kind), STACK)

        def of_layer(layer: int) -> Template:
            recipes = ((site, own[layer]) for site, own in self._recipes.items())
            return template(Kind.of(config, layer), *recipes)

        ends = Template(functools.partial(self.tuning.ends, config, self.recipe, backend))
        return ends, Stack([of_layer(layer) for layer in range(config.layers)])

    def init(self, outer: Template, stack: Stack, key: Array) -> Arrays:
        return outer.init(key) | stack.init(self.layer_keys(key))

    def layer_keys(self, key: Array) -> Array:
        """Return the key of each layer's first weights, in a model that is made from `key`."""
        return jax.random.split(jax.random.split(key, 3)[2], self.config.layers)

    def model(self, outer: Any, stack: Stack, arrays: Any, quantized: Any, training: bool) -> Any:
        return Transformer(outer, stack, arrays, quantized, self.packed, training)

    def after_update(self, before: Arrays, after: Arrays, terms: Arrays, finite: Any) -> Arrays:
        return rebalanced(self.config, before, after, terms, finite)

    @functools.cached_property
    def _recipes(self) -> RecipeMap:
        """Each site's recipe in each layer. It is empty if all follow the main one."""
        config, depth = self.config, self.config.layers
        if not self.recipe.per_layer and self.recipe.for_layer(depth - 1, depth) == self.recipe:
            return {}
        sites = {site.name: site.layers for site in stored_skeleton(config).sites.values()}
        found = recipe_map(self.recipe, list(sites), depth)
        # A rule for a layer that lacks a site must not give that site's other layers any state.
        return {
            site: [found[site][n if n in layers else layers[0]] for n in range(depth)]
            for site, layers in sites.items()
        }

    def _block(self, backend: Backend, kind: Kind, *rest: Any) -> Block:
        """Build one layer. `rest` has each site with its recipe, if those vary, and then a key."""
        *own, key = rest
        layer = LayerBuilder(self.config, self.recipe, backend, nnx.Rngs(key))
        block, recipes = Block(kind, layer), {}
        for site, linear in linears(block).items():
            recipes[site] = self._recipes.get(site, [self.recipe])
            scope, recipe = "/".join(site.split(".")[1:]), dict(own).get(site, self.recipe)
            linear.set_site(scope, recipe, recipes[site])
        self.tuning.convert(block, layer, recipes)
        return block


@dataclass(frozen=True)
class Prediction:
    """What a transformer makes of some rows. Its losses hold only some tokens' logits at a time."""

    hidden: Stream  # what the head reads
    targets: Int[Array, "batch seq"]  # each position's next token
    scored: Bool[Array, "batch seq"] | None  # None if every target counts
    ends: Ends

    def mean(self, share: Any, token_loss: TokenLoss | None = None, inputs: Any = None) -> Loss:
        """Return `share` times the mean loss of the scored tokens, and its metrics.

        `token_loss` and `inputs` are as for `total`.
        """
        weights = jnp.full(self.targets.shape, share / self.targets.size)
        weights = weights if self.scored is None else jnp.where(self.scored, weights, 0)
        return self.total(weights, token_loss, inputs)

    @jax.named_scope("head")
    def total(
        self, weights: PerToken, token_loss: TokenLoss | None = None, inputs: Any = None
    ) -> Loss:
        """Return the sum of the tokens' losses times their `weights`, and its metrics.

        The loss is the cross-entropy, or `token_loss(logits, log_sums, inputs)` on some tokens.
        That gives a dictionary of each token's "loss" and of any other metrics. `inputs` is any
        pytree with an entry for each token, and by default the targets. It gets no gradient.
        """
        head, kernel, rows = self.ends.output_head()
        head = replace(head, token_loss=token_loss)
        inputs = self.targets if inputs is None else inputs
        return head.total(self.hidden, kernel, inputs, weights, rows)

    def losses(self, token_loss: TokenLoss | None = None) -> PerToken:
        """Return each token's loss, or 0 if unscored. Its gradient keeps every logit."""
        return self.terms(token_loss)["loss"]

    @jax.named_scope("head")
    def terms(self, token_loss: TokenLoss | None = None) -> dict[str, PerToken]:
        """Return all that `token_loss` gives for each token, or 0 if it is unscored."""
        head, kernel, _ = self.ends.output_head()
        terms = replace(head, token_loss=token_loss).terms(self.hidden, kernel, self.targets)
        return (
            terms
            if self.scored is None
            else {n: jnp.where(self.scored, x, 0) for n, x in terms.items()}
        )

    def logits_of(self) -> Callable[[Array], Array]:
        """Return a function for another model's `token_loss`: the logits of some of `hidden`."""
        head, kernel, _ = self.ends.output_head()
        return head.of_chunks(kernel.astype(self.hidden.dtype), len(self.hidden))


@dataclass
class Transformer:
    """A transformer with its arrays. Call it on rows of token ids, which end in one more target."""

    ends: Ends
    stack: Stack
    arrays: Arrays
    quantized: Sequence[QuantizedKernels]
    packed: bool
    training: bool
    second: "Transformer | None" = None  # a frozen model that the objective has asked for
    _loads: list[tuple[Load, Any]] = field(default_factory=list)  # each call's, and its weight

    def __call__(
        self, rows: Int[Array, "batch seq_plus_one"], experts: Routes = None
    ) -> Prediction:
        ids, places, scored = unpack(rows) if self.packed else (rows, PLAIN, None)
        tokens, places = in_parts((ids[:, :-1], places))
        x, load = self.hidden(tokens, places, experts)
        if load is not None and self.training:
            self._loads.append((load, scored_share(rows) if self.packed else 1))
        x, (targets, scored) = self.ends.final_norm(x), in_parts((ids[:, 1:], scored))
        return Prediction(x, targets, scored, self.ends)

    def hidden(
        self, tokens: Tokens, places: Places = PLAIN, experts: Routes = None
    ) -> tuple[Stream, Load | None]:
        """Return what the last layer gives, and the load in each layer that has experts."""
        config, backend = self.ends.config, self.ends.backend
        places = places._replace(capacity=config.expert_capacity if self.training else None)

        def apply(block: Block, x: Stream, own: Any, lent: Any) -> Any:
            # Left free, the stream may be saved whole for the backward pass.
            x, *rest = block(constrain(x, STREAM), places._replace(experts=own[1]), own[0], lent)
            return constrain(x, STREAM), *rest

        x = self.ends.embed(tokens, places)
        unroll = self.training and backend.unroll and not backend.probing
        in_order = unroll and shard_shape(x.shape, STREAM)[1:] != x.shape[1:]
        how: Any = {"remat": config.remat, "unroll": unroll, "in_order": in_order}
        experts = None if experts is None else jnp.moveaxis(experts, 2, 0)
        by_layer = self.ends.embed_by_layer(tokens, x), experts
        return self.stack.scan(apply, x, by_layer, self.arrays, self.quantized, **how)

    def with_own_losses(self, loss: Loss, share: Any) -> Loss:
        """Add the experts' balancing loss of each call so far to an objective's `loss`."""
        if not self._loads:
            return loss
        (total, terms), config = loss, self.ends.config
        for load, scored in self._loads:
            balance = config.balance_weight * share * scored * imbalance(load, config)
            own = {"balance_loss": balance, "expert_tokens": load.tokens}
            own["dropped_tokens"] = load.dropped.sum()
            total += balance
            terms = terms | {n: terms[n] + x if n in terms else x for n, x in own.items()}
        return total, terms


@functools.cache
def stored_skeleton(config: ModelConfig, tuning: Tuning = Tuning()) -> Skeleton:
    """Describe a resolved model as it is stored, which is the same under every recipe."""
    return Skeleton(TransformerBlueprint(config, Wide(), tuning), Backend(Lowering.CPU))


def stored_parts(config: ModelConfig, tuning: Tuning = Tuning()) -> dict[str, Part]:
    """Return the arrays as which a resolved model is stored."""
    return stored_skeleton(config, tuning).parts
