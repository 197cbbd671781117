"""Which networks are trained, and with what: their class's settings, a preset's or the caller's."""

import json
from dataclasses import asdict, fields
from importlib.resources import files
from typing import Any, NamedTuple

from hopgt.models import MODELS, GraphModel, Schema
from hopgt.train.ensemble import Ensemble
from hopgt.train.trainer import TrainSettings

PRESETS = files("hopgt.train") / "presets.json"
AUTO = "auto"
AUTO_NETWORKS = ("columns", "smooth", "deep")


class Recipe(NamedTuple):
    """Of one network."""

    name: str
    settings: dict[str, Any]
    training: TrainSettings

    @classmethod
    def of(cls, name: str, settings: dict[str, Any]) -> "Recipe":
        rest = {**MODELS[name].training_defaults, **settings}
        training = {f.name: rest.pop(f.name) for f in fields(TrainSettings) if f.name in rest}
        return cls(name, asdict(MODELS[name].settings_type(**rest)), TrainSettings(**training))

    def build(self, schema: Schema, outputs: int) -> GraphModel:
        members = [
            MODELS[self.name](schema, outputs, **self.settings)
            for _ in range(self.training.members)
        ]
        return Ensemble(members) if members[1:] else members[0]

    def flat(self) -> dict[str, Any]:
        return {**self.settings, **asdict(self.training)}


def networks_of(model: str) -> tuple[str, ...]:
    if model != AUTO and model not in MODELS:
        raise ValueError(f"train: expected a model among {[AUTO, *MODELS]}, got {model!r}")
    return AUTO_NETWORKS if model == AUTO else (model,)


def setting_names(model: str) -> set[str]:
    kinds: list[Any] = [TrainSettings, *(MODELS[name].settings_type for name in networks_of(model))]
    return {entry.name for kind in kinds for entry in fields(kind)}


def implied_model(preset: str | None, settings: dict[str, Any]) -> str:
    """A preset, or a setting that only H²Gormer has, asks for it."""
    only_its = setting_names("h2gormer") - setting_names(AUTO)
    return "h2gormer" if preset is not None or only_its & settings.keys() else AUTO


def preset_settings(model: str, name: str) -> dict[str, Any]:
    presets = json.loads(PRESETS.read_text()).get(model, {})
    if name not in presets:
        raise ValueError(f"expected a preset of {model} among {list(presets)}, got {name!r}")
    return presets[name]


def recipes(model: str, settings: dict[str, Any]) -> list[Recipe]:
    """A setting goes to each of the model's networks that has it."""
    for name in sorted(settings.keys() - setting_names(model))[:1]:
        if owners := [other for other in MODELS if name in setting_names(other)]:
            raise ValueError(f"train: {name!r} is a setting of {owners}, but the model is {model}")
        raise TypeError(f"train: no model has a setting {name!r}")
    return [
        Recipe.of(
            network, {name: settings[name] for name in settings.keys() & setting_names(network)}
        )
        for network in networks_of(model)
    ]
