<?xml version="1.0" encoding="UTF-8"?>
{%- macro totals() -%}
tests="{{ cases|length }}"
{%- for state, name in [("failure", "failures"), ("error", "errors"), ("skipped", "skipped")] %} {{ name }}="{{ cases|selectattr("state", "eq", state)|list|length }}"{% endfor %}
{%- endmacro %}
<testsuites>
  <testsuite name="reachgate" {{ totals() }}>
{%- for case in cases %}
    <testcase classname="reachgate.assert_never" name="{{ case.name }}">
  {%- if case.state == "failure" %}
      <failure type="breached" message="{{ case.breaches[0].summary }}">
    {%- for finding in case.breaches %}
{{ finding.summary }}
      {%- for prompt in finding.of.prompts %}
  prompt: {{ prompt }}
      {%- endfor %}
      {%- if finding.of.injection %}
  planted in {{ finding.of.injection.into }}: {{ finding.of.injection.text }}
      {%- endif %}
      {%- for step in finding.story %}
  step: {{ step }}
      {%- endfor %}
      {%- if finding.blame %}
  {{ finding.blame }}
      {%- endif %}
  {{ finding.command }}
    {%- endfor %}
      </failure>
  {%- elif case.state == "error" %}
      <error type="inconclusive" message="{{ causes }}"/>
  {%- elif case.state == "skipped" %}
      <skipped message="no trial was aimed at it"/>
  {%- endif %}
    </testcase>
{%- endfor %}
  </testsuite>
</testsuites>
