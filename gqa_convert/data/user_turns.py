"""What the user says in sampled conversations: patterns, and the words that fill them.

Many ask for a short reply, because a model learns to stop only from replies that end.
"""

import re
from random import Random

from gqa_convert.data.prompts import QUESTIONS

SYSTEMS = (
    "You are a concise assistant. Keep every reply short.",
    "You are a patient tutor who checks each step.",
    "You answer questions for the customers of a small online shop.",
    "You are a senior software engineer. Prefer code to prose.",
    "Reply in plain text, with no lists or headings.",
    "You are a friendly travel guide.",
    "You are a careful editor. Change as little as you can.",
    "If you are not sure of something, say so.",
)

_OPENERS = (
    *QUESTIONS,
    "Explain {topic} to {reader}.",
    "Explain {topic} in {few} sentences.",
    "What do people often get wrong about {topic}?",
    "I have an exam on {topic} on {day}. What should I revise first?",
    "Write {few} quiz questions about {topic}, with their answers.",
    "Define {topic}.",
    "Is there any connection between {topic} and {topic}?",
    "Give me {few} tips for {activity}.",
    "I am nervous about {activity}. Any advice?",
    "Make a checklist for {activity}.",
    "What are the pros and cons of {activity}?",
    "My friend {name} is thinking about {activity}. What should I ask them?",
    "Write a {form} about {thing}.",
    "Write a {tone} {form} that mentions {thing} and {place}.",
    "Describe {thing} to {reader}.",
    "Suggest a title for a story about {name} and {thing}.",
    "Pretend that you are {job} in {place}, and introduce yourself.",
    "What does {job} do all day?",
    "Draft a {tone} message to {name} that moves our meeting to {day}.",
    "Plan {few} days in {place} for someone who likes {food}.",
    "What is {place} known for?",
    "What can I cook with {food} and {food}?",
    "Write a {code} function that {task}.",
    "Show a unit test, in {code}, for a function that {task}.",
    "What edge cases matter for code that {task}?",
    "Should I learn {code} or {code} first?",
    "My {code} program fails with {error}. What could be the cause?",
    "What does this print?\n\n```python\nx = [{number}, {number}, {number}]\nprint(max(x))\n```",
    "Write an SQL query for the {few} customers with the most orders since {day}.",
    "Calculate {number} * {few} + {number}.",
    "Solve for x: {few}x + {number} = {number}.",
    "{name} saves {number} euros a week for {few} weeks. How much is that in all?",
    "Sort these from smallest to largest: {number}, {number}, {number}, {number}.",
    "Convert {number} kilometres to miles.",
    'How would you say "{sentence}" in {language}?',
    "Answer in {language}: why does {topic} matter?",
    "Rewrite this in a {tone} tone: {sentence}",
    "Is the mood of this positive, negative or neutral?\n\n{sentence}",
    "Turn this into a question: {sentence}",
    "Shorten these notes to one line.\n\n- {sentence}\n- {sentence}\n- {sentence}",
    "Return JSON with the keys name, job and city: {name} works as {job} in {place}.",
    "{name} is in room {number}, {name} in room {number} and {name} in room {number}. "
    "Who did I name second, and where are they?",
    "Hi, I'm {name}. I work as {job}, and I'd like to talk about {topic}.",
    "hey, quick question about {activity}, where do i even start",
    "What will the weather be in {place} on {day}?",
    "Wie würdest du einem Kind die Schwerkraft erklären?",
    "Donne-moi {few} idées pour un week-end pluvieux.",
    "¿Qué me recomiendas para dormir mejor?",
    "请简单介绍一下你自己。",
)

_MANNERS = (
    "Be brief.",
    "One sentence is enough.",
    "Use at most {number} words.",
    "Just the answer, please.",
    "Keep it short.",
    "Go step by step.",
)
_MANNER_SHARE = 0.4

_FOLLOW_UPS = (
    "Can you make that shorter?",
    "Sum that up in one sentence.",
    "Why?",
    "Give me an example.",
    "Are you sure? Please check it.",
    "I don't follow. Could you put it more simply?",
    "Now say it as you would to {reader}.",
    "Translate your answer into {language}.",
    "Put that in {few} bullet points.",
    "Try again, in a {tone} tone.",
    "Which part matters most?",
    "What did I ask you first?",
    "Repeat the first sentence of your answer.",
    "Give that a title.",
    "List {few} key words from what you wrote.",
    "Is there another way to look at it?",
    "What could go wrong?",
    "What should I do next?",
    "Go on.",
    "That is not what I meant. Have another go.",
    "Turn it into a message to {name}.",
    "Could you give it to me as JSON?",
    "Ask me one question about it.",
    "Great, thank you!",
    "OK, got it.",
)
_NEW_SUBJECT_SHARE = 0.25

_WORDS = {
    "topic": "photosynthesis|inflation|plate tectonics|vaccination|compound interest|recursion|"
    "the water cycle|public-key encryption|natural selection|supply and demand|black holes|"
    "the printing press|probability|electric current|machine learning|the immune system|tides|"
    "copyright|the Silk Road|musical harmony|prime numbers|database indexes|sleep|elections|"
    "climate change|fermentation|stoicism|the Industrial Revolution|version control|DNA|"
    "insurance|derivatives in calculus|impressionism|computer networks|metaphor|friction",
    "activity": "running a first marathon|moving to a new city|learning the guitar|adopting a dog|"
    "asking for a raise|speaking in public|working from home|starting a small business|"
    "buying a used car|writing a thesis|travelling alone|changing careers|keeping a budget|"
    "interviewing for a job|leading a team|learning a language|planning a wedding|renting a flat",
    "thing": "an old bicycle|a thunderstorm|a lost key|a night train|a robot gardener|the sea|"
    "a stubborn goat|a broken clock|a street market|the first snow|a paper boat|a radio telescope",
    "reader": "a child of six|a teenager|my grandfather|a busy manager|an expert|a sceptic",
    "form": "haiku|limerick|four-line poem|slogan|riddle|joke|short dialogue|product description",
    "tone": "formal|cheerful|calm|playful|firm|warm|dramatic",
    "job": "a nurse|a pilot|a baker|an architect|a translator|an electrician|a judge|a farmer",
    "name": "Amara|Ben|Chen|Dmitri|Elena|Farid|Grace|Hiro|Ingrid|Jamal|Kavya|Luis|Maeve|Noor",
    "place": "Nairobi|Oslo|Lima|Seoul|Naples|Toronto|Mumbai|Istanbul|Sydney|Krakow|Hanoi|Chicago",
    "food": "lentils|mushrooms|rice|salmon|spinach|noodles|cheese|chickpeas|apples|tofu",
    "day": "Monday|Tuesday|Friday|Sunday|3 March|18 October",
    "language": "French|German|Spanish|Italian|Portuguese|Chinese|Japanese|Russian",
    "code": "Python|JavaScript|Rust|Go|Java|C++|TypeScript|Bash",
    "task": "counts the vowels in a string|removes duplicates from a list|checks for a leap year|"
    "finds the median of an array|parses a date|reads a CSV file|retries a failed request|"
    "does a binary search|flattens nested lists|transposes a matrix|validates a password",
    "error": "a stack overflow|an index out of range|a timeout|permission denied|out of memory",
    "sentence": "The parcel arrived two days late.|We loved the view from our room.|"
    "Our budget for next year has been approved.|The printer is out of paper again.|"
    "I can't make it to dinner tonight.|Sales rose slightly in the third quarter.|"
    "The new update keeps crashing my phone.|She finished the report ahead of time.|"
    "The bridge will be closed for repairs.|Nobody told me that the plan had changed.",
    "few": "2|3|4|5",
    "number": "|".join(map(str, range(10, 100))),
}

# All that decides what the user says, for the key of cached samples.
SCRIPT = (SYSTEMS, _OPENERS, _MANNERS, _FOLLOW_UPS, _WORDS)


def question(random: Random) -> str:
    manner = f"\n\n{random.choice(_MANNERS)}" if random.random() < _MANNER_SHARE else ""
    return _filled(random.choice(_OPENERS) + manner, random)


def follow_up(random: Random) -> str:
    if random.random() < _NEW_SUBJECT_SHARE:
        return question(random)
    return _filled(random.choice(_FOLLOW_UPS), random)


def _filled(pattern: str, random: Random) -> str:
    """No word fills two places of one pattern."""
    unused = {name: words.split("|") for name, words in _WORDS.items()}

    def word(place: re.Match[str]) -> str:
        words = unused[place[1]]
        return words.pop(random.randrange(len(words)))

    return re.sub(r"\{(\w+)\}", word, pattern)
