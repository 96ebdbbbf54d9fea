"""Structured output: whether sampled replies match their schemas, and a workload for its speed.

python -m benchmarks.structured check URL
python -m benchmarks.structured workload > schemas.jsonl
"""

import argparse
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx2
import jsonschema

Schema = dict[str, Any]


def _record(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _list(items: Schema, least: int, most: int) -> Schema:
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


def _whole(least: int, most: int) -> Schema:
    return {"type": "integer", "minimum": least, "maximum": most}


def _one_of(*options: Any) -> Schema:
    return {"enum": list(options)}


_TEXT: Schema = {"type": "string", "maxLength": 30}
_FLAG: Schema = {"type": "boolean"}
_NUMBER: Schema = {"type": "number"}
_POINT = _record(x=_whole(-99, 99), y=_whole(-99, 99))

# Records as applications ask for them, where names and punctuation are much of the text.
RECORDS: dict[str, Schema] = {
    "a customer": _record(
        first_name=_TEXT,
        last_name=_TEXT,
        age_in_years=_whole(18, 99),
        is_newsletter_subscriber=_FLAG,
    ),
    "a product review's analysis": _record(
        overall_sentiment=_one_of("positive", "neutral", "negative"),
        star_rating=_whole(1, 5),
        mentions_shipping=_FLAG,
        would_recommend=_FLAG,
    ),
    "an order": _record(
        order_status=_one_of("pending", "shipped", "delivered"),
        line_items=_list(_record(product_name=_TEXT, quantity=_whole(1, 9)), 2, 3),
    ),
    "a support ticket": _record(
        priority_level=_one_of("low", "medium", "high"),
        affected_component=_one_of("billing", "authentication", "dashboard"),
        requires_escalation=_FLAG,
        short_summary=_TEXT,
    ),
    "a weather report": _record(
        location=_record(city_name=_TEXT, country_code={"type": "string", "pattern": "^[A-Z]{2}$"}),
        temperature_celsius=_whole(-40, 50),
        sky_condition=_one_of("clear", "cloudy", "rain"),
    ),
    "a meeting": _record(
        title=_TEXT,
        start_date={"type": "string", "format": "date"},
        duration_minutes=_whole(5, 240) | {"multipleOf": 5},
        is_recurring=_FLAG,
    ),
    "a server's configuration": _record(
        listen_address={"type": "string", "format": "ipv4"},
        listen_port=_whole(1, 65535),
        tls_enabled=_FLAG,
        log_level=_one_of("debug", "info", "warning"),
    ),
    "a triangle": _record(corners=_list({"$ref": "#/$defs/Point"}, 3, 3), is_filled=_FLAG)
    | {"$defs": {"Point": _POINT}},
}
SCHEMAS: dict[str, Schema] = RECORDS | {
    "anything": {"type": "object"},
    "a colour": _one_of("red", "grün", "青", None, 3),
    "some words": _list({"type": "string", "minLength": 2, "maxLength": 8}, 1, 4),
    "a price": {"type": "number", "exclusiveMinimum": 0, "maximum": 99.5},
    "a tree": {
        "$ref": "#/$defs/Node",
        "$defs": {"Node": _record(name=_TEXT, children=_list({"$ref": "#/$defs/Node"}, 0, 2))},
    },
    "a pair": {"type": "array", "prefixItems": [_TEXT, _NUMBER], "items": False, "minItems": 2},
    "a pet": {
        "oneOf": [
            _record(kind={"const": "cat"}, lives=_whole(1, 9)),
            _record(kind={"const": "dog"}, barks=_FLAG),
        ]
    },
    "a nickname or none": _record(
        nickname={"anyOf": [_TEXT, {"type": "null"}]}, height={"type": ["number", "null"]}
    ),
    "some scores": {"type": "object", "additionalProperties": _whole(0, 100), "maxProperties": 3},
    "a book": {"allOf": [_record(title=_TEXT), _record(year=_whole(1400, 2100))]},
    "a user with optional fields": _record(
        id={"type": "string", "format": "uuid"},
        bio=_TEXT,
        email={"type": "string", "format": "email"},
    )
    | {"required": ["id"]},
    "a quotation": _record(**{'say "it"': {"type": "string"}, "a\\b": {"const": "line\nbreak"}}),
}


def body_for(name: str) -> dict[str, Any]:
    return {
        "messages": [{"role": "user", "content": f"Make up {name}, as JSON."}],
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "it", "schema": SCHEMAS[name]},
        },
    }


def check_reply(url: str, name: str, seed: int, max_tokens: int) -> str:
    """Returns `valid`, `cut`, or what is wrong."""
    body = body_for(name) | {"seed": seed, "temperature": 1, "max_tokens": max_tokens}
    response = httpx2.post(f"{url}/v1/chat/completions", json=body, timeout=600, trust_env=False)
    if response.is_error:
        return f"{name}: {response.text}"
    (choice,) = response.json()["choices"]
    if choice["finish_reason"] == "length":
        return "cut"
    try:
        value = json.loads(choice["message"]["content"])
        jsonschema.validate(value, SCHEMAS[name], format_checker=jsonschema.FormatChecker())
    except (ValueError, jsonschema.ValidationError) as error:
        return f"{name}: {choice['message']['content']!r}: {str(error).splitlines()[0]}"
    return "valid"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["check", "workload"])
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:8080")
    arguments = parser.parse_args()
    if arguments.what == "workload":
        return print(*(json.dumps(body_for(name)) for name in RECORDS), sep="\n")
    cases = [(name, seed) for name in SCHEMAS for seed in range(10)]
    with ThreadPoolExecutor(4) as clients:
        outcomes = Counter(
            clients.map(lambda case: check_reply(arguments.url, case[0], case[1], 256), cases)
        )
    for outcome, count in outcomes.most_common():
        print(f"{count:4} {outcome}")
    raise SystemExit(bool(outcomes.keys() - {"valid", "cut"}))


if __name__ == "__main__":
    main()
