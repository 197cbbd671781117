"""Searches H²Gormer's presets, without test labels: python -m experiments.search DATA...

A folder's name is its preset's. The trials are kept in --out, and a search continues from them.
"""

import argparse
import json
from pathlib import Path
from statistics import mean
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage

from experiments import parse
from experiments.validation import cross_validate
from hopgt.data import load_graph
from hopgt.train import train
from hopgt.train.recipe import PRESETS

CHOICES: dict[str, list[Any]] = {
    "hops": [1, 2, 3],
    "token_gain": [0.1, 0.3, 1.0],
    "layers": [1, 2],
    "encoder_layers": [1, 2, 3, 4],
    "width": [32, 64, 128],
    "heads": [1, 4],
    "dropout": [0.1, 0.3, 0.5, 0.7],
    "input_dropout": [0.0, 0.3, 0.5, 0.7],
    "node_dropout": [0.0, 0.2, 0.4],
    "input_l2": [0.0, 0.005, 0.02, 0.08],
    "label_smoothing": [0.0, 0.1],
    "lr": [0.005, 0.01],
    "featureless": ["learned", "degree", "both"],
    "penalize_vectors": [False, True],
}
MEMBERS = 3  # A trial trains one network, and its preset an ensemble of them.
FIXED = {"bias_gain": 0.1, "patience": 15}


def search(data: Any, study: optuna.Study, trials: int, preset: dict[str, Any]) -> dict[str, Any]:
    """The settings of lowest cross-validated loss. The defaults and `preset` are tried first."""
    run = train(data, "h2gormer", epochs=1, device="cpu")
    defaults, types = vars(run.model.settings) | vars(run.training), run.model.schema.node_types
    # Only the features of the classified type, and the input of an only type, are always kept.
    others = [t.name for t in types if t.name != run.target or (types[1:] and not t.num_features)]

    def settings(trial: optuna.trial.BaseTrial) -> dict[str, Any]:
        chosen = {name: trial.suggest_categorical(name, values) for name, values in CHOICES.items()}
        mute = [name for name in others if trial.suggest_categorical(f"mute {name}", [False, True])]
        return {**chosen, "mute": mute, **FIXED}

    def loss(trial: optuna.Trial) -> float:
        blends = []
        for fold, result in enumerate(cross_validate(data, model="h2gormer", **settings(trial))):
            blends.append(result.blend)
            trial.report(mean(blend.val_loss for blend in blends), fold)
            if trial.should_prune():
                raise optuna.TrialPruned
        trial.set_user_attr("accuracy", mean(blend.val_score for blend in blends))
        return mean(blend.val_loss for blend in blends)

    for start in [] if study.trials else [defaults, defaults | preset]:
        muted = {f"mute {name}": name in start["mute"] for name in others}
        study.enqueue_trial({name: start[name] for name in CHOICES} | muted, skip_if_exists=True)
    done = sum(trial.state.is_finished() for trial in study.trials)
    study.optimize(loss, n_trials=trials - done)
    return settings(study.best_trial)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/search.log"))
    parser.add_argument("--trials", type=int, default=14)
    options = parse(parser)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for folder in options.graphs:
        study = optuna.create_study(
            storage=JournalStorage(JournalFileBackend(str(options.out))),
            study_name=folder.name,
            sampler=optuna.samplers.TPESampler(n_startup_trials=4, seed=0),
            pruner=optuna.pruners.PercentilePruner(25, n_startup_trials=1),
            load_if_exists=True,
        )
        presets = json.loads(PRESETS.read_text())
        own = presets.setdefault("h2gormer", {})
        best = search(load_graph(folder), study, options.trials, own.get(folder.name, {}))
        own[folder.name] = {**best, "members": MEMBERS}
        Path(str(PRESETS)).write_text(json.dumps(presets, indent=1) + "\n")


if __name__ == "__main__":
    main()
