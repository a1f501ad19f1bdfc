"""Rewards that recipes in tests name by file."""

import zlib


def varied(response, row):
    return zlib.crc32(response.encode()) / 2**32


def constant(response, row):
    return 0.35


def varied_for_even_rows(response, row):
    return 0.35 if int(row["prompt"]) % 2 else varied(response, row)


def not_a_number(response, row):
    return float("nan")


def text(response, row):
    return "good"


def raises(response, row):
    return row["no such field"]
