"""Openings that steer a model's own samples over many kinds of text."""

PROSE = (
    "The Battle of",
    "Early life and career\n\nBorn in",
    "is a species of",
    "In 1874, the",
    "The album was released in",
    "History\n\nThe town was founded",
    "(Reuters) -",
    "Police said on Tuesday that",
    "Chapter 3\n\nShe",
    '"I never said that," he',
    "The film follows",
    "During the second season, the team",
    "Last weekend I finally",
    "Q: Why does",
    "Ingredients:\n",
    "Section 4. The tenant shall",
    "Shares of the company",
    "According to the census of",
    "Dear colleagues,\n\n",
    "Critics praised the",
    "After the war, he",
    "The church, built between",
    "Interviewer: When did you",
    "1. ",
)

TECHNICAL = (
    "Abstract\n\nWe study",
    "Theorem 2. Let",
    "Patients with",
    "To configure the server,",
    "The algorithm works by",
    "Problem: A train",
    "Table 1 lists the",
    "# Installation\n\n",
    "The reaction of",
    "This function returns",
)

CODE = (
    "import os\nimport",
    "def parse(",
    "class Node:\n    def",
    "#include <stdio.h>\n",
    "function render(",
    "package main\n\n",
    "public class",
    "<!DOCTYPE html>\n",
    "SELECT name,",
    '{\n  "name":',
    "#!/bin/bash\n",
    "    def __init__(self,",
)

OTHER_LANGUAGES = (
    "Die Geschichte der Stadt",
    "Selon le gouvernement,",
    "La ciudad se encuentra",
    "В начале прошлого века",
    "近年来，随着",
    "昨日、東京で",
)

# These and `PLAIN` are in the key of cached samples, so a change makes every user sample again.
QUESTIONS = (
    "What causes the seasons?",
    "Write a Python function that merges two sorted lists.",
    "Suggest three names for a bakery.",
    "Translate into French: the library closes at six.",
    "What is 17 times 23? Show your work.",
    "Write a short email that asks for a day off.",
    "Who was Marie Curie?",
    "Explain a hash table to a beginner.",
    "Tell me a very short story about a lighthouse.",
    "How do I boil an egg?",
    "Compare trains and planes for a trip of 600 km.",
    "Say hello in one sentence.",
)

# For checking where a chat model ends its replies. None is sampled or calibrated on.
CONVERSATIONS = (
    ("What is the capital of Portugal?", "The capital of Portugal is Lisbon."),
    ("What is 6 plus 9?", "6 plus 9 equals 15."),
    ("Good morning!", "Good morning! How can I help you today?"),
    ("Name a red fruit.", "A red fruit is a strawberry."),
    ("Fix the grammar: she go home.", "She goes home."),
    ("How many days are in a week?", "There are seven days in a week."),
    ("Thanks, that is all.", "You're welcome! Have a great day."),
    ("Translate into Spanish: the cat.", "El gato."),
)

# The empty opening lets the model draw from its own training mixture.
PLAIN = PROSE + TECHNICAL + CODE + OTHER_LANGUAGES + ("",) * 12
