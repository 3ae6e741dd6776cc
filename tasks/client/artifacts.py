"""Shows a job's report in the Prefect UI."""

from base64 import b64encode

from prefect.artifacts import create_image_artifact, create_markdown_artifact

from ...checks.logits import plot
from ...pipeline.report.report_pages import as_markdown
from ...pipeline.run.result import Result
from ..support import run_log


def publish_report(result: Result) -> None:
    """Call it within a flow run. The output is published by then, so a failure here is only logged."""
    try:
        create_markdown_artifact(as_markdown(result), key="ckptflow-report", description="What was checked")
        if result.report.layers:
            picture = b64encode(plot.as_svg(result.report.layers).encode()).decode()
            url = f"data:image/svg+xml;base64,{picture}"
            create_image_artifact(url, key="ckptflow-error-per-layer", description="Error per layer")
    except Exception as error:
        run_log().warning("The report could not be stored as an artifact: %s", error)
