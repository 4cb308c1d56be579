"""The prompts for both servers. No text is used twice, so no cache can remember its answer."""

import random

TOPICS = [
    f"{request} {subject}."
    for request in ("Write an essay on", "Tell a long story about")
    for subject in (
        "a lighthouse keeper",
        "the invention of printing",
        "bees in winter",
        "a journey across the desert",
        "the first railways",
        "an old violin",
        "the deep sea",
        "a village market",
        "the moons of Jupiter",
        "a lost map",
        "the Roman roads",
        "a mountain rescue",
        "the origin of chess",
        "a city without cars",
        "the migration of whales",
        "a family bakery",
        "the Arctic night",
        "a forgotten library",
        "the first airplane",
        "a garden on a roof",
        "the Silk Road",
        "an island volcano",
        "the discovery of penicillin",
        "a travelling circus",
    )
]

# Each has a few spelling mistakes to correct.
MISSPELT_TEXTS = [
    "The ferry leaves the harbour at seven every morning and crosses to the island in forty "
    "minutes. Most passengers are comuters who work at the fish farm, but in summer the deck fills "
    "with hikers and their dogs. The captain has sailed this route for twenty years. She knows "
    "every sandbank by name, and she can tell from the colour of the water when the wether is "
    "about to turn. Last winter a storm kept the boat in port for nine days, and the island shop "
    "ran out of bread, milk and candles. Since then the council has kept a store of suplies in the "
    "old school, enough to feed two hundred people for a month.",
    "Our library will close for repairs on the first of March and open again in the middle of "
    "June. The roof has leaked since last autumn, and the heating no longer reaches the uper "
    "floor. While the work goes on, readers can borrow books from a van that will stop in the "
    "market square on Tuesdays and Fridays. Nobody will be fined for late returns during this "
    "peroid. The children's reading hour moves to the town hall, where there is more room for "
    "prams. We thank everyone for their patience, and we hope that the new windows and the quiet "
    "study room will be worth the wait. Please ask the staff if you have any questons.",
    "To make the soup, chop two onions and fry them gently in butter until they are soft. Add "
    "four carrots, a stick of celery and a large potatoe, all cut into small pieces. Pour in a "
    "litre of stock and let the pot simmer for half an hour with the lid on. When the vegtables "
    "fall apart under a fork, take the pot off the heat and blend everything until it is smooth. "
    "Season with salt, pepper and a little lemon juice. The soup keeps for three days in the "
    "fridge, and it tastes even better on the second day. Serve it very hot, with a spoonful of "
    "cream and a thick slice of toasted bred on the side.",
    "The team met on Monday to discuss why the last release was two weeks late. Everyone agreed "
    "that testing had started too close to the deadline, and that nobody was responsable for the "
    "final checks. From now on, each change will be reviewed by a second person on the day it is "
    "written. The support desk asked for earlier notice of new features, because customers often "
    "hear about them first. Maria will prepare a short calender of planned work and send it round "
    "every month. The next meeting is on the twelfth, in the small room on the third floor. Please "
    "read the attached report beforehand and bring your own sugestions.",
    "Otters returned to the river about ten years ago, after the paper mill closed and the water "
    "became clean again. They are shy animals and hunt mostly at night, so few visiters ever see "
    "one. The best signs are footprints in the mud and fish scales on the flat stones under the "
    "bridge. A female raises two or three cubs alone and teaches them to swim when they are three "
    "months old. Roads are now their greatest danger, espesially when floods force them out of "
    "the water. Volunteers have built dry ledges inside several tunnels, and cameras show that "
    "the animals use them almost evry night of the year.",
    "Thank you for your letter about the broken washing machine. We are sorry that our engineer "
    "did not arrive on the day we had promissed, and that you had to call three times to get an "
    "answer. This is not the service that we want to give. A new pump has been ordered and should "
    "reach our workshop by Thursday. We will phone you as soon as it comes, so that you can choose "
    "a convinient time for the repair. There will be no charge for parts or labour. We have also "
    "extended your guarantee by one year, and we will gladly pay for the laundry costs if you "
    "send us the reciepts before the end of next month.",
]

FOLLOW_UPS = [
    "Thank you. Which of these goods would spoil first, and why do you think so?",
    "Now tell me which town appears most often in the list that I gave you.",
    "How could the company make these deliveries cheaper during the next year?",
]

_TOWNS = ["Leeds", "Porto", "Graz", "Lyon", "Turin", "Ghent", "Malmo", "Krakow"]
_GOODS = ["apples", "nails", "wool", "paper", "cheese", "lamps", "rope", "tea", "bricks"]


def long_document(seed, lines):
    """Return a list of deliveries that differs from its first word on for each seed."""
    pick = random.Random(seed)
    deliveries = [
        f"A driver took {pick.randrange(2, 99)} boxes of {pick.choice(_GOODS)} "
        f"from {pick.choice(_TOWNS)} to {pick.choice(_TOWNS)}."
        for _ in range(lines)
    ]
    return "\n".join([f"{seed}. Deliveries", *deliveries])
