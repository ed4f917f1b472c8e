"""Which chat template vLLM uses for a model, and for which models it uses none."""

from dataclasses import dataclass

from kvrouter.protocols.prompts import Inexact, Json

# vLLM builds the chat prompts of these architectures in Python, and ignores any template.
_OWN_RENDERERS = ("GptOss", "DeepseekV32", "DeepseekV4", "KimiK3", "MoonshotKimia", "Inkling", "HYV4VL")
_MISTRAL_TYPES = ("mistral", "mixtral", "ministral", "pixtral", "voxtral")


@dataclass(frozen=True)
class ModelTemplates:
    """What a model's files say of its chat prompts."""

    config: Json  # config.json
    named: dict[str, str]  # the tokenizer's templates
    of_processor: str | None  # a multimodal processor's
    has_mistral_params: bool  # params.json, which comes with weights in Mistral's own format


def pick_templates(model: ModelTemplates, override: str | None) -> tuple[str, str]:
    """For requests without tools, and for those with them. `override` is --chat-template. Raises Inexact."""
    if _has_own_renderer(model) or (_uses_mistral_tokenizer(model) and not override):
        raise Inexact("vLLM builds this model's chat prompts without a template")
    if override:
        return override, override
    default = model.named.get("default")
    # The processor's template is used only when there are no tools.
    without_tools = model.of_processor or default
    if not without_tools:
        raise Inexact("the model has no chat template; give the workers' with --chat-template")
    with_tools = model.named.get("tool_use", default) or without_tools
    return without_tools, with_tools


def uses_harmony(config: Json) -> bool:
    """By a model's config.json."""
    return config.get("model_type") == "gpt_oss"


def _has_own_renderer(model: ModelTemplates) -> bool:
    architectures = model.config.get("architectures") or ()
    return any(name.startswith(_OWN_RENDERERS) for name in architectures)


def _uses_mistral_tokenizer(model: ModelTemplates) -> bool:
    model_type = model.config.get("model_type", "mistral")
    return model.has_mistral_params and model_type.startswith(_MISTRAL_TYPES)
