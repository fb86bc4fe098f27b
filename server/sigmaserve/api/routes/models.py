"""The model list, and loading and unloading at run time."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict, Field

from sigmaserve.api.body import BodyReader
from sigmaserve.api.dependencies import ServiceDependency, TenantDependency
from sigmaserve.api.errors import HttpError, describe_errors
from sigmaserve.api.responses import describe_request_body
from sigmaserve.errors import FieldError
from sigmaserve.executor.model_entry import ModelEntry
from sigmaserve.service.inputs.conditioning import get_supported_syntaxes, get_unsupported_fields
from sigmaserve.service.inputs.parser import load_json_pairs
from sigmaserve.service.inputs.processor import process_request
from sigmaserve.service.inputs.sampling import get_supported_samplers
from sigmaserve.service.inputs.schemas import GenerateRequest
from sigmaserve.service.outputs.schemas import ModelCard, ModelLimits, ModelList, ModelStatus, PlanCard
from sigmaserve.service.service import Service
from sigmaserve.tenant import Tenant
from sigmaserve_models.sampling.schedules import SCHEDULE_OPTIONS, get_supported_schedules

router = APIRouter(prefix="/models", responses=describe_errors(503))


class ModelSelection(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str = Field(description="A name from `GET /models`.")


_COMMAND_OPTIONS: dict[str, Any] = {
    "response_model_exclude_none": True,
    "responses": describe_errors(403, 404, 408, 413, 415, 422, 500),
    "openapi_extra": describe_request_body(ModelSelection.model_json_schema()),
}


@router.get("", name="models", response_model_exclude_none=True)
async def list_models(service: ServiceDependency, tenant: TenantDependency) -> ModelList:
    """List the models. The first is the default. Only a loaded one has more than a name and a state."""
    service.check_accepting()
    entries = await service.catalog.list_entries(tenant)
    return ModelList(models=[_describe_model(entry, service, tenant) for entry in entries])


@router.post("/load", **_COMMAND_OPTIONS)
async def load_model(request: Request, service: ServiceDependency) -> ModelCard | ModelStatus:
    """Load a model, even one that failed before, and answer when it is loaded. This may evict others."""
    return await _run_command(request, service, service.executor.registry.load)


@router.post("/unload", **_COMMAND_OPTIONS)
async def unload_model(request: Request, service: ServiceDependency) -> ModelCard | ModelStatus:
    """Free a model once its accepted requests have ended, and then answer. Its next request loads it again."""
    return await _run_command(request, service, service.executor.registry.unload)


async def _run_command(
    request: Request, service: Service, command: Callable[[ModelEntry], Coroutine[Any, Any, None]]
) -> ModelCard | ModelStatus:
    """The drain waits for a command, and it continues if its client disconnects."""
    tenant: Tenant = request.state.tenant
    if not tenant.admin:
        raise HttpError(403, "not_admin", "Loading and unloading need the key of a tenant with admin = true.")

    async def find_and_run(name: str) -> ModelCard | ModelStatus:
        entry = await service.catalog.find_entry(name, tenant)
        await command(entry)
        return _describe_model(entry, service, tenant)

    with service.track_upload(tenant) as upload:
        name = await BodyReader(request, upload, service.config.limits.client_timeout).read_json(_parse_model_name)
        service.check_accepting(upload)
        return await upload.wait_for(asyncio.create_task(find_and_run(name)))


def _parse_model_name(body: bytes) -> str:
    match list(load_json_pairs(body)):
        case [("model", str(name))]:
            return name
    raise FieldError("model", 'The body must be {"model": NAME}, with a name from GET /models and no other field.')


def _describe_model(entry: ModelEntry, service: Service, tenant: Tenant) -> ModelCard | ModelStatus:
    if (state := service.executor.registry.get_state(entry)) == "loaded":
        return _build_model_card(entry.name, service, tenant)
    return ModelStatus(name=entry.name, state=state, error=entry.error)


def _build_model_card(name: str, service: Service, tenant: Tenant) -> ModelCard:
    model, limits = service.models[name], service.config.limits
    info, preconditioner = model.info, model.info.preconditioner
    defaults = process_request(GenerateRequest(model=name), service.models, limits, "defaults").parameters
    return ModelCard(
        name=name,
        state="loaded",
        family=info.family,
        prediction=preconditioner.prediction,
        weights_hash=info.weights_hash,
        precision=model.precision,
        runner=model.runner,
        devices=list(service.executor.devices),
        full_batch=service.get_full_batch_size(name),
        defaults=GenerateRequest(**defaults | {"seed": None}),
        limits=ModelLimits(
            max_steps=limits.max_steps,
            max_images=min(limits.max_images, tenant.max_pending_images or limits.max_images),
            max_width=info.max_size[0],
            max_height=info.max_size[1],
            stride=info.stride,
            resizable=info.resizable,
            max_prompt_tokens=min((limit.max_tokens for limit in info.prompt_limits), default=None),
            max_clip_skip=info.max_clip_skip or None,
            max_reference_images=info.max_reference_images or None,
            sigma_max=preconditioner.sigma_max,
        ),
        fields=[field for field in GenerateRequest.model_fields if field not in get_unsupported_fields(info)],
        samplers={sampler: list(options) for sampler, options in get_supported_samplers(preconditioner).items()},
        schedules={schedule: list(SCHEDULE_OPTIONS[schedule]) for schedule in get_supported_schedules(preconditioner)},
        prompt_syntaxes=list(get_supported_syntaxes(info)),
        labels=list(info.labels),
        safety_checker=info.has_safety_checker,
        plans=[
            PlanCard(
                id=plan.id,
                steps=plan.steps,
                **plan.model_dump(include={"size", "size_range", "guidance"}),
                **plan.quality._asdict(),
            )
            for plan in model.plans
        ],
    )
