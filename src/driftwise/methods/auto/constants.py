"""Every number that shapes what `auto` does, with its reason. Users set none of them."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Bar:
    """What a correction has to show in the audit."""

    merit: float
    """In standard deviations, since on a long stream any trifle is significant."""
    errors: float
    """Standard errors on top of that."""
    lost_information: float
    """How much such a loss counts against the other two scores. It may mean a bias, or just a run of one class."""
    spared: float = 1.0
    """The share of `errors` that the followed one is spared, so that the verdict does not flicker."""


@dataclass(frozen=True)
class Constants:
    """The numbers in brackets are those of the equations in docs/auto.md."""

    # Source data.
    source_images: int = 2000
    """Measured once. More would hardly sharpen the statistics, and would slow the start."""
    class_groups: int = 50
    """The commonest classes, whose effect on each layer is kept. It bounds the size of the state."""
    images_to_know_a_class: int = 20
    """With fewer, a class's effect on the layers is mostly sampling noise."""

    # The window (1, 2).
    longest_window: int = 1000
    """Images. Past this the sampling error is negligible, and slow drift would be followed late."""
    recent_images: int = 16
    """What is compared with the window to find a change: the fewest that average out single images."""
    tolerated_change: float = 0.1
    """In squared standard deviations of one image. A change of class moves the description about this far."""
    outlier: float = 5.0
    """Standard deviations at which one descriptor is clipped, so that it cannot signal a change alone."""
    foreign: float = 6.0
    """The mean squared deviation from which an image is not of the window's kind. Few of its kind pass 4."""
    foreign_in_a_row: int = 3
    """One or two such images are an accident. Three are a new condition, and all evidence expires."""
    scenes: int = 16
    """The latest distinct images, with which each new one is compared."""
    new_below: float = 0.7
    repeat_above: float = 0.85
    """Correlations of coarse layouts. Unrelated images rarely reach the first; a shaking camera keeps the second."""
    least_novelty: float = 0.0
    """What an image counts for even if it is a repeat."""

    # The gate (3, 4).
    chance_margin: float = 2.0
    """How many times its expected size the sampling error may be before it counts as a shift."""
    class_margin: float = 1.5
    """The same for the distance of the farthest source class, which is itself an estimate."""
    misread_run: float = 4.0
    """A run of one class that is half recognised shows a quarter of the imbalance of one that is fully recognised."""
    class_residual: float = 0.6
    """The share of a class's squared distance that may be left once the predicted classes are accounted for."""
    class_per_image: float = 0.6
    """Without source data: a class's squared distance, as a share of one image's."""
    stored_slack: float = 0.5
    """Stored statistics come from augmented images, so clean ones lie off by this share of one image's distance."""
    least_stored_slack: float = 0.05
    least_class_allowance: float = 0.01
    """What is left of these two allowances under a shift that is plainly larger than they are."""
    severity_power: int = 3
    """How fast they fall to that. A steep fall keeps them whole on unshifted input."""
    allowance: float = 1.0
    strength: float = 1.0
    """Factors on the layers' whole allowance, and on what they undo."""

    # The input filter (5).
    largest_gain: float = 8.0
    """More would mostly amplify the rounding of 8-bit pixels."""
    restored_detail: float = 0.5
    """Missing detail may be lost and not just faint, so only this share of it is restored."""

    # How much of the stream gets more than one plain pass.
    learnt_images: int = 150
    learnt_if_followed: int = 150
    """Layer statistics are taken from this many images in each window's length, so from all after a change. The
    second holds while the whole correction is followed, when that pass also gives the answer."""
    longest_layer_pool: int = 400
    """Of those images, so that the layers' pool reaches back about as far as a few windows."""
    audited_images: int = 30
    """The same for the audit, in which each image costs up to four passes."""
    longest_audit: int = 200
    """Enough for a lead of a fifth of a standard deviation to be clear."""
    close_verdict: float = 1.5
    much_moved: float = 0.1
    more_if_close: float = 3.0
    """Within so many standard errors of the bar, and with this share of probability at stake, more is audited."""
    repeat_weight: float = 0.02
    """A camera on one still scene is audited every 50 frames."""

    # The audit (6, 7).
    least_stake: float = 0.01
    """The merit times the share of probability moved. A slight correction can shift every score and no answer."""
    bar_with_vote: Bar = Bar(merit=0.05, errors=0.5, lost_information=0.5)
    bar_without_vote: Bar = Bar(merit=0.15, errors=0.75, lost_information=2.0)
    """Margins alone prove less than a vote."""
    reversal: float = 3.0
    """Standard errors by which a losing batch must fall short of the running lead to void it."""

    # Class means (8, 9).
    most_classes: int = 256
    most_components: int = 256
    """Together they bound a stream's class means at 256 kB."""
    shrinkage: float = 0.7
    """Towards the identity. A few hundred source images cannot fill a covariance matrix."""
    class_prior: float = 3.0
    """Images' worth by which a class mean is held to the source's."""
    shift_prior: float = 20.0
    """The same for the shift that all classes share."""
    class_horizon: int = 200
    shift_horizon: int = 50
    """Images after which the class means, and the latest shift that they share, have mostly forgotten."""
    class_lead: float = 2.0
    """Standard errors that are taken off the means' gain, since a few images can show one by chance."""
    class_weight: float = 0.9
    """The discriminant's largest share in the answer. The rest keeps what the head learnt from more data."""
    class_gain: tuple[float, float] = (0.03, 0.1)
    """By how much the moved means must cut the squared distance to new images for any of that share, and for all.
    Unshifted streams stay below the first, and shifted ones that gain lie above the second."""
    class_coverage: tuple[float, float] = (0.5, 0.75)
    """The same for the share of the classes that occur. The mean of an absent class settles on the model's mistakes."""

    # Label memory (10).
    chains: tuple[tuple[float, float], ...] = ((0.3, 1), (0.6, 1), (0.85, 1), (0.96, 1), (0.99, 1), (0.9, 0.1))
    """The chance that the class stays, and the weight of the latest image. The last is the rival of the others:
    independent images whose mix of classes drifts, which is also what a model's changing bias looks like."""
    temperatures: tuple[float, ...] = (0.25, 0.5, 1.0, 2.0, 4.0)
    """At which the chains read the logits, so that the model need not be calibrated."""
    believed: float = 0.6
    """Whether there are runs is judged on top answers, each believed this far. In soft outputs, a faint but lasting
    bias would add up to an endless run."""
    scored_images: int = 400
    """Over which the chains are compared."""
    evidence_of_runs: float = 5.0
    """Nats by which a chain must have predicted better than "no runs" before it is used."""
    smoothing: float = 0.1
    usual_images: int = 500
    """The model's usual outputs are a mean over this many, smoothed so that no class is ruled out."""
    clear_on_source: float = 0.55
    clear_on_stream: float = 1.2
    """An answer is clear, and stays, if its margin passes the source's or the stream's mean margin times this."""


CONSTANTS = Constants()

# One frame of a segmenter or detector holds many classes and many samples of each channel. So a few frames say enough,
# even of one road, and less is allowed for chance and class. But much of what sets the frames apart from the source is
# their content, so only a part is undone. The lead that a night leaves is large and fades slowly, so none is spared.
DENSE = replace(
    CONSTANTS,
    source_images=100,
    longest_window=100,
    least_novelty=0.5,
    allowance=0.01,
    strength=0.25,
    learnt_images=8,
    learnt_if_followed=100,
    longest_layer_pool=4,
    audited_images=8,
    longest_audit=24,
    bar_without_vote=Bar(merit=0.15, errors=1.25, lost_information=0.0, spared=0.0),
)


def constants_for(dense: bool) -> Constants:
    return DENSE if dense else CONSTANTS
