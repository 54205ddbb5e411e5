"""The artifacts that a method starts from: the source-only model and the teacher's soft targets."""

from fastda.config.schema import Config
from fastda.pipelines.spec import is_same_dataset
from fastda.storage.checkpoint import InitializationArtifacts
from fastda.training.preparation import PreparedRun
from fastda.training.request import RunRequest
from fastda.training.teaching import add_soft_targets, add_source_statistics


def create_initial_artifacts(run: PreparedRun) -> InitializationArtifacts:
    """Return the artifacts of a new run's first checkpoint, which precedes the source-only model."""
    embeddings = run.encoder.embed_class_names(run.factory.task.classes) if run.encoder else []
    class_embeddings = {str(index): tensor for index, tensor in enumerate(embeddings) if tensor is not None}
    return InitializationArtifacts(
        baseline={},
        source_summary={},
        source_network={},
        source_standardiser={},
        known_classes={},
        guess={},
        teacher=[],
        class_embeddings=class_embeddings,
    )


def complete_artifacts(run: PreparedRun, artifacts: InitializationArtifacts, quiet: bool) -> InitializationArtifacts:
    """Return `artifacts`, which has the source-only weights if there are any, completed identically on all ranks.

    A refinement starts from its parent's artifacts instead, because it has no source.
    """
    request, factory = run.request, run.factory
    weights, uses_teacher = artifacts["baseline"], _uses_teacher(request, factory.config)
    if parent := request.parent_checkpoint:
        artifacts, weights = parent["groundwork"] | {"guess": {}, "teacher": []}, parent["predictor"]["weights"]
        is_same_target = is_same_dataset(parent["data"]["target"], run.fingerprints["target"])
        inherits_labels = "held_out_predictions" in parent["groundwork"]["guess"] and bool(factory.task.labelled_target)
        is_new_target = not is_same_target and "target" in request.explicit_settings
        is_unadapted = is_new_target or parent["config"]["method"] == "source_only"
        if not factory.config.vector_size:  # an adapted network may have surpassed its teacher
            uses_teacher &= is_unadapted and bool(artifacts["source_network"])
        uses_teacher |= request.has_new_labels or inherits_labels
        if is_unadapted:
            artifacts["baseline"] = weights
        elif uses_teacher and is_same_target and not request.has_new_labels:  # its teacher may have had the real source
            artifacts |= {"guess": parent["groundwork"]["guess"], "teacher": parent["groundwork"]["teacher"]}
    if factory.config.vector_size:
        add_source_statistics(artifacts, run, factory.load_classifier(weights) if weights else None)
    if uses_teacher and not artifacts["guess"]:
        weights = request.annotations["initial_weights"] if request.annotations else weights
        add_soft_targets(artifacts, run, weights, quiet)
    return factory.distributed.all_gather(artifacts)[0]


def should_train_baseline(request: RunRequest, config: Config) -> bool:
    """Return whether the run trains a source-only model before its method."""
    is_adaptation_method = request.method.uses_source and request.method.uses_target
    return is_adaptation_method and (config.baseline or _uses_teacher(request, config))


def is_teacher_missing(run: PreparedRun, artifacts: InitializationArtifacts) -> bool:
    """Return whether a resumed run on pixels needs a teacher that its `artifacts` lack, as those of format 2 do."""
    config, method = run.factory.config, run.request.method
    is_required = method.uses_source and not config.vector_size and _uses_teacher(run.request, config)
    return is_required and bool(artifacts["baseline"]) and not artifacts["guess"]


def _uses_teacher(request: RunRequest, config: Config) -> bool:
    has_teacher = config.vector_size or config.baseline or not request.method.uses_source
    return bool(has_teacher and config.estimate_shares and request.method.uses_target)
