"""Describes the dialects' routes in OpenAPI."""

import inspect
import re
from collections import defaultdict
from collections.abc import Sequence

from pydantic.json_schema import models_json_schema

import glisk
from glisk.api.bodies import FormBody, body_type
from glisk.api.dialect import Dialect
from glisk.api.forms import CONTENT_TYPE
from glisk.utils.types import Json

RESPONSES = {
    "200": {"description": "The reply, in the shape of the API that the route belongs to."},
    "default": {"description": "An error in that API's shape, whose message names the cause."},
}


def openapi(dialects: Sequence[Dialect]) -> Json:
    endpoints = [endpoint for dialect in dialects for endpoint in dialect.routes.values()]
    references, schemas = models_json_schema(
        [(kind, "validation") for kind in map(body_type, endpoints) if kind],
        ref_template="#/components/schemas/{model}",
    )
    paths: dict[str, Json] = defaultdict(dict)
    for dialect in dialects:
        for (method, route), endpoint in dialect.routes.items():
            path = route.replace(":path}", "}")
            operation: Json = {"summary": inspect.getdoc(endpoint) or "", "responses": RESPONSES}
            operation["parameters"] = [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in re.findall(r"\{(\w+)\}", path)
            ]
            if kind := body_type(endpoint):
                content_type = CONTENT_TYPE if issubclass(kind, FormBody) else "application/json"
                content = {content_type: {"schema": references[kind, "validation"]}}
                operation["requestBody"] = {"required": True, "content": content}
            paths[path][method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Glisk", "version": glisk.__version__},
        "paths": paths,
        "components": {"schemas": schemas.get("$defs", {})},
    }
