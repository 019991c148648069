"""Whether a metric is better high or low: by its name, and by how it moves as a model learns."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from typing import Literal

Mode = Literal["min", "max"]

_LOWER_IS_BETTER = re.compile(
    r"loss(es)?|err(or)?s?|nll|ce|xent|crossentropy|logloss|perplexity|ppl|bpc|bpb|bpd|[rn]*ms[el]e?|[nw]?mae|[sw]?mape"
    r"|mase|wer|cer|ter|eer|fid|kid|lpips|ece|brier|crps|kl|kld|regret|latency|hausdorff|hd|chamfer|fpr|fnr"
)
_HIGHER_IS_BETTER = re.compile(
    r"[a-z]*(acc|accuracy|auc|auroc|precision|recall|iou)|(m[ai]cro)?f|fscore|fbeta|fmeasure|auprc|aupr|aucpr|m?ap"
    r"|sensitivity|specificity|tpr|m?dice|dsc|jaccard|psnr|snr|(si)?sdr|(ms)?ssim|pesq|stoi|n?dcg|mrr|hits?|hitrate"
    r"|mcc|matthews|kappa|qwk|spearmanr?|pearsonr?|kendall(tau)?|corr|correlation|(sacre)?bleu|rouge(l|lsum)?|meteor"
    r"|chrf|cider|bertscore|em|exactmatch|rewards?|returns?|winrate|success|top|rsquared|explainedvariance|nmi|ari"
    r"|silhouette|(log)?likelihood|loglik|similarity"
)
# These turn a name round, or make it another quantity: `neg_mse`, `one_minus_dice`, `accuracy_drop`, `time_to_reward`.
_UNCLEAR = re.compile(
    r"neg|negative|minus|inv|inverse|gap|drop|diff|delta|std|var|to|time|cost|penalty|dist(ance)?|free|no[nt]?|reduction"
    r"|deficit|residual|improvement|gain|decrease|(in|im|mis|un)(acc|accuracy|precision)"
)
_NEUTRAL = {
    "val",
    "valid",
    "validation",
    "eval",
    "dev",
    "test",
    "full",
    "train",
    "epoch",
    "mean",
    "score",
    "rate",
    "top",
}
_SUBTRACTED = re.compile(r"(^|[/(])(1|100)? ?- ?[A-Za-z]")  # `1-acc`, `val/-loss`

_EARLY_EVALUATIONS = 5  # Later, overfitting makes any validation metric worse while the training loss falls.
_FEWEST_MOVES = 3
_MOSTLY = 0.8


def _words_and_stems(metric: str) -> tuple[list[str], list[str]]:
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", metric).lower()
    words = re.findall(r"[a-z]+(?:[_@-]?\d+)?", spaced)
    return words, [word.rstrip("0123456789_@-") for word in words]


def known_mode(metric: str) -> Mode | None:
    """The direction that a well-known name implies. `dice_loss` is a loss, and `top1_error` an error."""
    words, stems = _words_and_stems(metric)
    if any(_UNCLEAR.fullmatch(stem) for stem in stems) or _SUBTRACTED.search(metric):
        return None
    if any(_LOWER_IS_BETTER.fullmatch(stem) for stem in stems):
        return "min"
    joined = [first + second for first, second in itertools.pairwise(stems)]
    names = [stem for stem, word in zip(stems, words, strict=True) if word not in ("f", "top")]
    if "r2" in words or any(_HIGHER_IS_BETTER.fullmatch(name) for name in names + joined):
        return "max"
    return None


def direction_warning(metric: str, mode: Mode, curves: Iterable[Sequence[tuple[float, float]]]) -> str | None:
    """Says so if the metric gets worse as the training loss falls. A curve is a trial's (loss, metric) pairs."""
    # A plain loss does rise while a model memorises. In a longer name, a word that we do not know may turn it round.
    if known_mode(metric) == mode and len(set(_words_and_stems(metric)[1]) - _NEUTRAL) <= 1:
        return None
    sign = 1 if mode == "min" else -1
    worse = better = 0
    for curve in curves:
        early = [pair for pair in curve[:_EARLY_EVALUATIONS] if all(map(math.isfinite, pair))]
        for (loss, value), (later_loss, later_value) in itertools.combinations(early, 2):
            if later_loss < loss:
                worse += sign * later_value > sign * value
                better += sign * later_value < sign * value
    if worse < _FEWEST_MOVES or worse < _MOSTLY * (worse + better):
        return None
    aim, moves, other = ("minimised", "rises", "max") if mode == "min" else ("maximised", "falls", "min")
    return (
        f"{metric} is {aim}, but it {moves} as the training loss falls, so the least trained model looks best. "
        f"If the direction is wrong, set mode: {other}."
    )
