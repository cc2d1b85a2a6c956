"A small tokenizer with real merges, a small language model, and conversations for them."

import functools
import re

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
WORDS = "one two three four five six seven eight nine ten".split()


def tokenizer(template=TEMPLATE):
    "Whatever looks like a special token in the `template` is one."
    special = ["<eos>", "<bos>", *sorted(set(re.findall(r"<\|\w+\|>|<\w+_of_turn>|\[/?[A-Z_]+\]", template)))]
    learnt = ByteLevelBPETokenizer()
    learnt.train_from_iterator([" ".join(WORDS * 3) + ".\n\nSay", *WORDS] * 3, 600, 1, False, special)
    options = dict(eos_token="<eos>", bos_token="<bos>", pad_token="<eos>", chat_template=template)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=learnt._tokenizer, **options)


usual = functools.cache(tokenizer)


def llama(seed=0, **options):
    "Its vocabulary is large enough for the head to be taken in chunks."
    torch.manual_seed(seed)
    sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    config = transformers.LlamaConfig(vocab_size=512, eos_token_id=0, bos_token_id=1, **sizes | options)
    return transformers.LlamaForCausalLM(config)


def adapted(**options):
    import peft

    return peft.get_peft_model(llama(), peft.LoraConfig(task_type="CAUSAL_LM", r=4, **options))


def said(*texts, first="user"):
    roles = ["user", "assistant"][:: 1 if first == "user" else -1]
    return [{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)]


def counting(n=20):
    "The answer is the next two numbers. The questions differ in length."
    rows = [(" ".join(WORDS[max(i % 8 - i // 8, 0) : i % 8 + 1]), " ".join(WORDS[i % 8 + 1 :][:2])) for i in range(n)]
    return [{"messages": said(*row)} for row in rows]


def pairs(n=16):
    rows = [row["messages"] for row in counting(n)]
    wrong = [said(" ".join(["ten"] * (1 + i % 3)), first="assistant") for i in range(n)]
    return [{"prompt": row[:1], "chosen": row[1:], "rejected": other} for row, other in zip(rows, wrong)]
