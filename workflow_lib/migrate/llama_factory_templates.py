"""LLaMA-Factory's named chat templates. It uses those in place of the tokenizer's own, so they are written out."""

from workflow_lib.migrate.translation import Translation
from workflow_lib.migrate.values import text

_LLAMA_3 = (
    "{{ bos_token }}{% for message in messages %}"
    r"{{ '<|start_header_id|>' + message.role + '<|end_header_id|>\n\n' + message.content + '<|eot_id|>' }}"
    "{% endfor %}"
    r"{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}"
)
_GEMMA = (
    "{{ bos_token }}{% for message in messages if message.role != 'system' %}"
    r"{{ '<start_of_turn>' + ('model' if message.role == 'assistant' else message.role) + '\n' }}"
    r"{% if loop.first and messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}{% endif %}"
    r"{{ message.content + '<end_of_turn>\n' }}"
    "{% endfor %}"
    r"{% if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"
)
_TEMPLATES = {"llama3": _LLAMA_3, "gemma": _GEMMA, "gemma3": _GEMMA} | dict.fromkeys(
    ("chatml", "qwen", "qwen3_nothink"), "chatml"
)
_SYSTEM_MESSAGES = {"qwen": "You are Qwen, created by Alibaba Cloud. You are a helpful assistant."}


def translate_template(t: Translation, chats: bool) -> None:
    if not chats:
        t.ignore("template default_system", why="plain text has none")
        return
    if "model.chat_template" in t.request.changes:
        t.ignore("template", why="--set gives the template")
    elif (name := t.value("template")) in _TEMPLATES and not t.request.to_mindspeed:
        t.put("model.chat_template", _TEMPLATES[name], "template")
        if name in _SYSTEM_MESSAGES and not t.has("default_system"):
            t.put("model.system_message", _SYSTEM_MESSAGES[name], "template")
    t.refuse(
        "template",
        why=f"only {', '.join(sorted(_TEMPLATES))} are written out. Give a Jinja file with "
        "--set model.chat_template=FILE. Without it, the tokenizer's own template is used",
    )
    t.copy("default_system", "model.system_message", text)
