"""The schemas of the replies in unseen.jsonl."""

from datetime import date, datetime
from decimal import Decimal
from typing import Literal

from pydantic import BaseModel


class Observation(BaseModel):
    station_id: str
    observed_at: datetime
    temperature_c: float
    wind_speed_kmh: float
    humidity_percent: int
    condition: Literal["clear", "cloudy", "rain", "snow", "fog"]
    gust_kmh: float | None = None


class Ticket(BaseModel):
    ticket_id: int
    subject: str
    status: Literal["open", "pending", "solved", "closed"]
    created_at: datetime
    tags: list[str]
    assignee_email: str | None = None
    due_date: date | None = None


class InvoiceLine(BaseModel):
    description: str
    amount: Decimal


class Invoice(BaseModel):
    invoice_number: str
    status: Literal["draft", "open", "paid", "void"]
    total: Decimal
    currency: str
    issued_on: date
    lines: list[InvoiceLine]
    paid_on: date | None = None


class Flight(BaseModel):
    flight_number: str
    origin: str
    destination: str
    departure_time: datetime
    status: Literal["scheduled", "delayed", "departed", "landed", "cancelled"]
    duration_minutes: int
    gate: str | None = None


class Video(BaseModel):
    video_id: str
    title: str
    duration_seconds: int
    view_count: int
    published_at: datetime
    visibility: Literal["public", "unlisted", "private"]
    captions: list[str] = []


class Attendee(BaseModel):
    email: str
    response: Literal["accepted", "declined", "tentative", "needs_action"]


class CalendarEvent(BaseModel):
    event_id: str
    title: str
    starts_at: datetime
    ends_at: datetime
    status: Literal["confirmed", "tentative", "cancelled"]
    attendees: list[Attendee] = []
    location: str | None = None


class SmsMessage(BaseModel):
    message_id: str
    to: str
    status: Literal["queued", "sent", "delivered", "undelivered"]
    segments: int
    sent_at: datetime | None = None
    price_usd: Decimal | None = None


class RoomOffer(BaseModel):
    room_id: str
    check_in: date
    nightly_rate: Decimal
    currency: str
    max_guests: int
    refundable: bool
    size_sqm: float | None = None


class Author(BaseModel):
    login: str
    id: int


class PullRequest(BaseModel):
    number: int
    title: str
    state: Literal["open", "closed", "merged"]
    author: Author
    changed_files: int
    labels: list[str]
    merged_at: datetime | None = None


class SensorReading(BaseModel):
    device_id: str
    measured_at: datetime
    pressure_kpa: float
    flow_l_per_min: float
    valve_open: bool
    battery_percent: int | None = None


class Subscription(BaseModel):
    subscription_id: str
    status: Literal["trialing", "active", "past_due", "canceled"]
    price: Decimal
    currency: str
    interval: Literal["month", "year"]
    seats: int
    renews_on: date | None = None


class Deduction(BaseModel):
    name: str
    amount: Decimal


class Payslip(BaseModel):
    employee_id: int
    pay_date: date
    gross_pay: Decimal
    net_pay: Decimal
    currency: str
    deductions: list[Deduction]
    hours_worked: float | None = None


class DnsRecord(BaseModel):
    name: str
    type: Literal["A", "AAAA", "CNAME", "MX", "TXT"]
    values: list[str]
    ttl_seconds: int
    priority: int | None = None
    modified_at: datetime | None = None


class Policy(BaseModel):
    policy_number: str
    status: Literal["active", "lapsed", "expired", "cancelled"]
    annual_premium: Decimal
    coverage_limit: Decimal
    currency: str
    effective_date: date
    expiry_date: date
    deductible: Decimal | None = None


class Workout(BaseModel):
    activity_id: int
    sport: Literal["run", "ride", "swim", "walk"]
    started_at: datetime
    distance_km: float
    moving_time_seconds: int
    elevation_gain_m: float | None = None
    average_heart_rate_bpm: int | None = None
