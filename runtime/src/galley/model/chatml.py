"""Builds a small byte-level ChatML tokenizer, for models with a trimmed vocabulary."""

from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from galley.family import Renderer

END_OF_TEXT, TURN_START, TURN_END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
THINK, END_THINK = Renderer().thinking_start, Renderer().thinking_end
WORDS = (THINK, END_THINK, "system", "user", "assistant")

TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' ~ message.role ~ '\\n' ~ message.content ~ '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}"
    "{{ '<|im_start|>assistant\\n' }}"
    "{% if enable_thinking is false %}"
    f"{{{{ '{THINK}\\n\\n{END_THINK}\\n\\n' }}}}"
    "{% endif %}"
    "{% endif %}"
)


def write_chatml_tokenizer(folder: Path, vocabulary: int = 0) -> int:
    """Writes the tokenizer, and returns the end-of-turn id. Spare ids decode to their numbers."""
    symbols = [
        *sorted(pre_tokenizers.ByteLevel.alphabet()),
        END_OF_TEXT,
        TURN_START,
        TURN_END,
        *WORDS,
    ]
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
