"""A shop's support desk: its questions, and tools that make up their records."""

import json
from pathlib import Path
from random import Random

SYSTEM_PROMPT = (
    "You work at the support desk of an online shop. When a customer asks about a delivery, look "
    "up the order, track its parcel and check the shop's rules, one tool at a time. Say what you "
    "are about to do before each call. Never guess a date or a price, and refund an order only if "
    "the rules allow it. Then answer politely, in two sentences."
)
HANDBOOK = Path(__file__).with_name("shop_handbook.txt").read_text()
QUESTIONS = (
    "Hello, my order {} should have come last week. Where is it?",
    "I am still waiting for order {}. Can you tell me what has happened?",
    "Order {} has not arrived, and I need it soon. What can you do for me?",
    "Is there any news of my order {}? It seems to be late.",
)
ITEMS = ("kettle", "desk lamp", "rain jacket", "backpack", "keyboard", "tent", "toaster", "rug")
CITIES = ("Leeds", "Lyon", "Porto", "Graz", "Ghent", "Turin", "Malmo", "Cork")
DELAYS = ("snow", "a strike", "a customs check", "a full depot", "a broken van")


def question(number: int) -> str:
    return QUESTIONS[number % len(QUESTIONS)].format(order_asked_about(number))


def order_asked_about(number: int) -> int:
    return Random(f"order {number}").randint(10000, 99999)


def get_order(order_id: int) -> str:
    """Looks up an order: its item, its price and the number of its parcel.

    Args:
        order_id: The number on the customer's receipt.
    """
    random = Random(str(order_id))
    item, price, parcel = random.choice(ITEMS), random.randint(15, 99), random.randint(1000, 9999)
    return json.dumps({"item": item, "euros": price, "status": "shipped", "parcel": parcel})


def track_parcel(parcel: int) -> str:
    """Asks the carrier where a parcel was last scanned, and how late it is.

    Args:
        parcel: The number of the parcel, from its order.
    """
    random = Random(str(parcel))
    city, cause = random.choice(CITIES), random.choice(DELAYS)
    return json.dumps({"last_scan": city, "days_late": random.randint(2, 9), "cause": cause})


def search_policy(query: str) -> str:
    """Returns the passage of the shop's rules that best matches a query.

    Args:
        query: A few words on the customer's problem.
    """
    voucher = Random(str(query)).choice((5, 10, 15))
    return f"A late parcel earns a voucher of {voucher} euros. After 14 days we refund the order."


def refund_order(order_id: int, reason: str) -> str:
    """Pays an order's price back to the customer's card. This cannot be undone.

    Args:
        order_id: The number on the customer's receipt.
        reason: Why the order is refunded, for the accounts.
    """
    return json.dumps({"order_id": order_id, "refunded": True, "reason": reason})


TOOLS = (get_order, track_parcel, search_policy, refund_order)
