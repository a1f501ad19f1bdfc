"""Builds a small byte-level ChatML tokenizer, for models with a trimmed vocabulary."""

from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from galley.family import Renderer

END_OF_TEXT, TURN_START, TURN_END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
THINK, END_THINK = Renderer().thinking_start, Renderer().thinking_end
WORDS = (THINK, END_THINK, "system", "user", "assistant")
WHOLE_CALL = '<tool_call>\n{"name": "roll_die", "arguments": {}}\n</tool_call>'
"""The text of the first spare id. A random model would never spell a valid call byte by byte."""

SKIP_THINKING = f"{{{{ '{THINK}\\n\\n{END_THINK}\\n\\n' if enable_thinking is false }}}}"
TEMPLATE = (
    "{% set merged = tools and messages[0].role == 'system' %}"
    "{% if tools %}"
    "{{ '<|im_start|>system\\n' ~ (messages[0].content ~ '\\n\\n' if merged else '') }}"
    "{{ 'Tools:' }}"
    "{% for tool in tools %}{{ '\\n' ~ (tool.function or tool) | tojson }}{% endfor %}"
    "{{ '<|im_end|>\\n' }}"
    "{% endif %}"
    "{% for message in (messages[1:] if merged else messages) %}"
    "{% if message.role == 'tool' %}"
    "{{ '<|im_start|>user' if loop.first or loop.previtem.role != 'tool' }}"
    "{{ '\\n<tool_response>\\n' ~ message.content ~ '\\n</tool_response>' }}"
    "{{ '<|im_end|>\\n' if loop.last or loop.nextitem.role != 'tool' }}"
    "{% else %}"
    "{{ '<|im_start|>' ~ message.role ~ '\\n' }}"
    f"{{% if tools and message.role == 'assistant' %}}{SKIP_THINKING}{{% endif %}}"
    "{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}"
    "{% set call = call.function or call %}"
    "{{ '\\n' if message.content or not loop.first }}"
    """{{ '<tool_call>\\n{"name": "' ~ call.name ~ '", "arguments": ' }}"""
    "{{ call.arguments if call.arguments is string else call.arguments | tojson }}"
    "{{ '}\\n</tool_call>' }}"
    "{% endfor %}"
    "{{ '<|im_end|>\\n' }}"
    "{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}"
    "{{ '<|im_start|>assistant\\n' }}"
    f"{SKIP_THINKING}"
    "{% endif %}"
)


def write_chatml_tokenizer(folder: Path, vocabulary: int = 0) -> int:
    """Writes the tokenizer, and returns the end-of-turn id.

    The first spare id decodes to a tool call and the others to their numbers. No text encodes to
    them, since the tokenizer has no merges.
    """
    symbols = [
        *sorted(pre_tokenizers.ByteLevel.alphabet()),
        END_OF_TEXT,
        TURN_START,
        TURN_END,
        *WORDS,
    ]
    if vocabulary > len(symbols):
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        symbols.append(as_bytes.pre_tokenize_str(WHOLE_CALL)[0][0])
    symbols += [f"[{spare}]" for spare in range(len(symbols), vocabulary)]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens([END_OF_TEXT, TURN_START, TURN_END])
    core.add_tokens(list(WORDS))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=TURN_END, pad_token=END_OF_TEXT, chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    return int(tokenizer.eos_token_id)
