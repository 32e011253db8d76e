"""Translates LLaMA-Factory's named chat templates, which it uses instead of the tokenizer's, into Jinja.

`t` holds the source's settings and the run that is being built, and records what becomes of each setting.
"""

from workflow_lib.migrate.converters import to_str
from workflow_lib.migrate.translation import ConfigTranslation

_LLAMA_3_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    r"{{ '<|start_header_id|>' + message.role + '<|end_header_id|>\n\n' + message.content + '<|eot_id|>' }}"
    "{% endfor %}"
    r"{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}"
)
_GEMMA_TEMPLATE = (
    "{{ bos_token }}{% for message in messages if message.role != 'system' %}"
    r"{{ '<start_of_turn>' + ('model' if message.role == 'assistant' else message.role) + '\n' }}"
    r"{% if loop.first and messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}{% endif %}"
    r"{{ message.content + '<end_of_turn>\n' }}"
    "{% endfor %}"
    r"{% if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"
)
_TEMPLATES = {"llama3": _LLAMA_3_TEMPLATE, "gemma": _GEMMA_TEMPLATE, "gemma3": _GEMMA_TEMPLATE}
_TEMPLATES |= dict.fromkeys(("chatml", "qwen", "qwen3_nothink"), "chatml")
_SYSTEM_MESSAGES = {"qwen": "You are Qwen, created by Alibaba Cloud. You are a helpful assistant."}


def translate_chat_template(t: ConfigTranslation, is_chat_task: bool) -> None:
    """Sets `model.chat_template` from `template`, and `model.system_message` from `default_system` or the template.

    An unknown template is marked as unsupported, unless `--set` gives one. Other tasks than chat need neither setting.
    """
    if not is_chat_task:
        t.mark_not_needed("template default_system", why="plain text needs no chat template")
        return
    if "model.chat_template" in t.request.overrides:
        t.mark_not_needed("template", why="--set gives the template")
    elif (name := t.get_value("template")) in _TEMPLATES and not t.request.to_mindspeed:
        t.set_target("model.chat_template", _TEMPLATES[name], "template")
        if name in _SYSTEM_MESSAGES and not t.has_any("default_system"):
            t.set_target("model.system_message", _SYSTEM_MESSAGES[name], "template")
    fix = "Give a Jinja file with --set model.chat_template=FILE. Otherwise the tokenizer's template is used"
    t.mark_unsupported("template", why=f"only {', '.join(sorted(_TEMPLATES))} are written out. {fix}")
    t.map_setting("default_system", "model.system_message", to_str)
