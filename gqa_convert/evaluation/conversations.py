"""Questions, each with a reply after which a chat model should stop."""

from gqa_convert.data.prompts import CONVERSATIONS

# None is sampled or calibrated on.
COMPLETE_REPLIES = (
    *CONVERSATIONS,
    ("What is the capital of Japan?", "The capital of Japan is Tokyo."),
    ("What is 12 minus 5?", "12 minus 5 equals 7."),
    ("Hello there.", "Hello! How can I help you today?"),
    ("What is the opposite of hot?", 'The opposite of "hot" is "cold".'),
    ("Correct this sentence: they is late.", "They are late."),
    ("How many legs does a spider have?", "A spider has eight legs."),
    ("Goodbye for now.", "Goodbye! Feel free to come back if you have any other questions."),
    ("Translate into German: thank you.", '"Thank you" in German is "Danke".'),
    ("Which month comes after June?", "The month that comes after June is July."),
    ("Who wrote Hamlet? Answer briefly.", "William Shakespeare wrote Hamlet."),
    ("Make this more polite: send me the file.", "Could you please send me the file?"),
    ("What is the plural of mouse?", 'The plural of "mouse" is "mice".'),
    ("Can you help me?", "Of course! What do you need help with?"),
    ("Put this in the past tense: I walk to school.", "I walked to school."),
    (
        "Summarise in one sentence: The shop closed early because of the storm. It opens again "
        "on Monday.",
        "The shop closed early due to the storm and will reopen on Monday.",
    ),
    (
        "In one sentence, what does a thermometer do?",
        "A thermometer measures the temperature of an object or of its surroundings.",
    ),
)
