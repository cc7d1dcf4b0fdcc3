"""A chat model's answers beside its source's, on 30 prompts whose answers can be checked.

Usage: bench_chat.py MODEL SOURCE [MOST_TOKENS]

Decoding is greedy. An answer is right if it matches its pattern, which is a coarse check, so read
the answers too. Earlier replies in a conversation are fixed, so both models get the same prompts.
"""

import re
import sys
from itertools import takewhile

from harness import report

from gqa_convert.architectures.model import model_at
from gqa_convert.data.tokenizer import Tokenizer
from gqa_convert.runtime.decoding import continue_prompts
from gqa_convert.runtime.hardware import pick_device
from gqa_convert.runtime.lazy_model import LazyModel
from gqa_convert.runtime.placement import whole

# A pattern for the answer, then the turns. None of this is sampled, calibrated or validated on.
CASES = (
    ("Ottawa", "Which city is the capital of Canada?"),
    ("Jupiter", "Name the largest planet in the solar system."),
    ("Au", "Give the chemical symbol for gold."),
    ("Leonardo|Vinci", "Who painted the Mona Lisa?"),
    ("Pacific", "Which ocean is the largest?"),
    ("1945", "In which year did the Second World War end?"),
    ("Portuguese", "Which language do most people in Brazil speak?"),
    ("Austen", "Who is the author of Pride and Prejudice?"),
    ("Africa", "On which continent is the Sahara?"),
    ("(?<!-)green", "Which colour do you get by mixing blue and yellow paint?"),
    ("56", "What is 7 times 8?"),
    ("42", "Add 25 and 17."),
    ("12", "What is the square root of 144?"),
    ("120", "How many minutes are there in two hours?"),
    ("6|six", "Tom has 10 marbles and loses 4. How many are left?"),
    ("chien", "What is the French word for dog?"),
    ("agua", "What is the Spanish word for water?"),
    ("bought", "What is the past tense of the verb buy?"),
    ("len", "Which built-in Python function gives the number of items in a list?"),
    ("Hyper ?text Markup Language", "What does HTML stand for?"),
    ("GOOD NIGHT", "Write this in capital letters: good night"),
    ("4817", "The gate code is 4817 and the flat number is 23. What is the gate code?"),
    ("Saturday", "If today is Friday, which day is tomorrow?"),
    (
        "kim@fernlab.example",
        "Copy the email address from this note: Call after six or write to kim@fernlab.example.",
    ),
    (
        "Tobias",
        "My name is Tobias and I keep bees.",
        "Nice to meet you! Beekeeping is a fine hobby.",
        "What is my name?",
    ),
    (
        "Rome",
        "Which city is the capital of Spain?",
        "The capital of Spain is Madrid.",
        "And of Italy?",
    ),
    ("40", "What is 4 times 5?", "4 times 5 is 20.", "Now double that."),
    (
        "pelican",
        "Remember this password: pelican.",
        "I will remember it.",
        "How many sides does a triangle have?",
        "A triangle has three sides.",
        "What was the password?",
    ),
    (
        "Thursday",
        "My dentist appointment is on Wednesday.",
        "Noted.",
        "Sorry, it has moved to Thursday.",
        "Thanks for the update.",
        "On which day is my appointment?",
    ),
    (
        "Biscuit",
        "I have a cat called Biscuit and a parrot called Captain.",
        "They sound like good company.",
        "What is my cat called?",
    ),
)


def is_right(pattern, answer):
    """Case counts only where the pattern is in capitals."""
    return bool(re.search(rf"\b({pattern})\b", answer, 0 if pattern.isupper() else re.IGNORECASE))


def answers(name, most):
    """Each case's reply, and whether it ended within `most` tokens."""
    model = model_at(name).fetched()
    tokenizer = Tokenizer(model.source)
    if not tokenizer.chats:
        sys.exit(f"{name} has no chat template. Give a chat model.")
    rows = []
    for _, *turns in CASES:
        messages = [
            {"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(turns)
        ]
        rows.append(tokenizer.encode(tokenizer.render(messages, reply_follows=True)))
    module, length = (
        whole(LazyModel(model.as_saved, pick_device("auto"))),
        max(map(len, rows)) + most,
    )
    written = continue_prompts(module, rows, length, lambda x, _: x.argmax(-1), lambda _: None)
    replies = [
        list(takewhile(lambda one: one not in tokenizer.stops, row[len(prompt) :][:most]))
        for row, prompt in zip(written.tolist(), rows, strict=True)
    ]
    return [(tokenizer.decode(one), len(one) < most) for one in replies]


def main(model, source, most=96):
    results = {"model": answers(model, int(most)), "source": answers(source, int(most))}
    for index, (pattern, *turns) in enumerate(CASES):
        print(f"{index + 1}. {' / '.join(turns[::2])}  [{pattern}]")
        for label, replies in results.items():
            text, stopped = replies[index]
            verdict = "right" if is_right(pattern, text) else "wrong"
            print(f"   {label:6} {verdict}{'' if stopped else ', runs on'}: {text!r}")
    for label, replies in results.items():
        right = sum(is_right(case[0], text) for case, (text, _) in zip(CASES, replies, strict=True))
        stops = sum(stopped for _, stopped in replies) / len(CASES)
        report(label, f"{right} of {len(CASES)} right, {stops:.0%} stop within {most} tokens")


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(*sys.argv[1:])
